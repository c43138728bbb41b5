"""Every public function, class and method has the numpydoc sections of the API reference."""

import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import pstrat

ROOT = Path(__file__).resolve().parents[2]
API_ENTRY = re.compile(r"^::: (\S+)(\n +options:\n +members: false)?", re.MULTILINE)


def find_public_methods(cls):
    """Yield (name, method) for the public methods that `cls` defines or inherits from pstrat."""
    for name, member in inspect.getmembers(cls, inspect.isroutine):
        if name.startswith("_") or isinstance(member, cached_property):
            continue
        if (getattr(member, "__module__", None) or "").startswith("pstrat."):
            yield f"{cls.__name__}.{name}", member


def find_public_objects():
    """Yield (name, object) for each function, class and method that docs/api.md renders."""
    for path, hides_members in API_ENTRY.findall((ROOT / "docs" / "api.md").read_text()):
        entry = pkgutil.resolve_name(path)
        is_module = inspect.ismodule(entry)
        for member in [getattr(entry, name) for name in entry.__all__] if is_module else [entry]:
            yield member.__name__, member
            if inspect.isclass(member) and not hides_members:
                yield from find_public_methods(member)


def parse_sections(docstring):
    """Return the text of each numpydoc section, by title."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_field_names(section):
    """Return the names that the `name : type` lines of a section declare."""
    declarations = re.findall(r"^(\S.*?)(?: :.*)?$", section, re.MULTILINE)
    return {name.strip("\\* ") for line in declarations for name in line.split(",")}


def has_private_constructor(public_object):
    """Return whether `public_object` is a result class that only pstrat constructs."""
    bases = getattr(public_object, "__mro__", ())[1:]
    return public_object is pstrat.Fit or pstrat.Estimate in bases


def find_docstring_gaps(public_object):
    """Return what the docstring of `public_object` lacks."""
    sections = parse_sections(inspect.getdoc(public_object) or "")
    signature = inspect.signature(public_object)
    parameters = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    documented = parse_field_names(sections.get("Parameters", ""))
    gaps = []
    if inspect.isclass(public_object):
        # The fields of a result class, which users read and do not pass, are its Attributes.
        documented |= parse_field_names(sections.get("Attributes", ""))
    elif signature.return_annotation not in (None, "None") and "Returns" not in sections:
        gaps.append("Returns")
    if not has_private_constructor(public_object):
        gaps += [f"Parameters: {name}" for name in sorted(parameters - documented)]
    if ">>>" not in sections.get("Examples", ""):
        gaps.append("Examples")
    return gaps


PUBLIC_OBJECTS = dict(find_public_objects())


def test_public_docstrings_have_parameters_returns_and_examples():
    assert {"Fit.effect", "Model", "wald"} <= PUBLIC_OBJECTS.keys()
    gaps = {name: find_docstring_gaps(member) for name, member in PUBLIC_OBJECTS.items()}
    assert {name: missing for name, missing in gaps.items() if missing} == {}


def test_missing_sections_are_detected():
    def scale_values(values, factor) -> list:
        """Scale `values`.

        Parameters
        ----------
        values : list of float
            They are multiplied by
            factor
        """

    assert find_docstring_gaps(scale_values) == ["Returns", "Parameters: factor", "Examples"]


def test_api_reference_lists_every_exported_name():
    exported = {name for name in pstrat.__all__ if not inspect.ismodule(getattr(pstrat, name))}
    assert exported - PUBLIC_OBJECTS.keys() == set()
