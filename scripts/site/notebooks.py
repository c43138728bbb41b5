"""A mkdocs hook that runs each notebook in examples/ and adds it to the site, with its results.

A cell that raises an error fails the build. A cell that warns fails a strict build.
"""

import hashlib
import logging
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import MarkdownExporter
from traitlets.config import Config

HOOK_DIRECTORY = Path(__file__).parent
ROOT = HOOK_DIRECTORY.parents[1]
#: Executed notebooks, so that editing a page under `mkdocs serve` does not run them all again.
CACHE_DIRECTORY = ROOT / ".cache" / "notebooks"
LOGGER = logging.getLogger("mkdocs.hooks.notebooks")
#: The first fit on a machine logs this text, which is not a warning from the notebook.
COMPILATION_NOTICE = "compiling its sampler"


def on_files(files, config):
    def add_file(name, content):
        files.append(File.generated(config, name, content=content))

    for path in sorted(ROOT.glob("examples/*.ipynb")):
        notebook = execute_notebook(path)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if is_displayed_output(output)]
        for problem in find_problems(notebook):
            LOGGER.warning(f"examples/{path.name} {problem}")
        page, figures = render_markdown(notebook, path.stem)
        add_file(f"examples/{path.stem}.md", page)
        add_file(f"examples/{path.name}", path.read_bytes())
        for name, image in figures.items():
            add_file(f"examples/{name}", image)
    add_file("examples/notebooks.css", (HOOK_DIRECTORY / "notebooks.css").read_bytes())
    return files


def on_page_markdown(markdown, **_):
    """Rewrite links to notebook files as links to their generated pages."""
    return re.sub(r"\]\(\.\./(examples/\w+)\.ipynb", r"](\1.md", markdown)


def execute_notebook(path):
    """Return the executed notebook, from the cache if it and the package are unchanged."""
    digest = hashlib.sha256()
    for source in (path, ROOT / "requirements-dev.txt", *sorted(ROOT.glob("pstrat/**/*.py"))):
        digest.update(source.read_bytes())
    cache_path = CACHE_DIRECTORY / path.name
    if cache_path.exists():
        notebook = nbformat.read(cache_path, as_version=4)
        if notebook.metadata.get("digest") == digest.hexdigest():
            return notebook

    LOGGER.info(f"Running examples/{path.name}")
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as directory:
        # On POSIX, use Unix sockets in a private directory instead of TCP ports.
        transport_options = (
            {"transport": "ipc", "ip": f"{directory}/kernel"} if os.name == "posix" else {}
        )
        client = NotebookClient(notebook, config=Config(KernelManager=transport_options))
        client.coalesce_streams = True
        try:
            client.execute(cwd=directory)
        except CellExecutionError as error:
            raise PluginError(f"examples/{path.name} failed. {error}") from None
    notebook.metadata.pop("widgets", None)
    notebook.metadata["digest"] = digest.hexdigest()
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, cache_path)
    return notebook


def is_displayed_output(output):
    """Return False for a progress bar, a blank output or the compilation notice."""
    if output.output_type == "stream":
        return any(
            line.strip() and COMPILATION_NOTICE not in line for line in output.text.splitlines()
        )
    is_widget = "application/vnd.jupyter.widget-view+json" in output.data
    return not is_widget and bool(output.data.get("text/plain", "").strip())


def find_problems(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    for output in outputs:
        if output.get("name") == "stderr":
            yield f"warned: {output.text}"
    if not any("image/png" in output.get("data", {}) for output in outputs):
        yield "drew no figure."


def render_markdown(notebook, name):
    """Return the Markdown page, and a mapping from file name to image data."""
    exporter = MarkdownExporter(template_file=str(HOOK_DIRECTORY / "notebook.md.j2"))
    exporter.register_filter("mathml", convert_math_to_mathml)
    page, resources = exporter.from_notebook_node(notebook, {"unique_key": name})
    return page, resources["outputs"]


def convert_math_to_mathml(markdown):
    """Convert TeX to MathML, which browsers render without an external script."""

    def convert_formula(match):
        return convert(match[2], display="block" if match[1] == "$$" else "inline")

    return re.sub(r"(\$\$?)(.+?)\1", convert_formula, markdown)
