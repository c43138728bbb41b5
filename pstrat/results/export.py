"""Rendering of a table as LaTeX, HTML, Markdown or Word, with all text escaped."""

import re
from collections.abc import Callable
from html import escape
from io import BytesIO
from textwrap import wrap
from typing import Any

import pandas as pd

from pstrat.results.printing import FormattedTable, escape_control_characters, format_number

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    # LaTeX would parse a row's leading bracket or star as part of the preceding line break.
    | {"[": "{[}", "*": "{*}"}
    | dict.fromkeys("\t\n\r", " ")
)
#: A table with more columns than this uses a smaller font.
_MAX_FULL_SIZE_COLUMNS = 7
_LATEX_HEADER_WIDTH = 11
#: These classes stop Jupyter from typesetting the text between two dollar signs.
NO_MATH_CLASSES = "tex2jax_ignore mathjax_ignore"


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return escape(re.sub(r"[\\`*_|\[\]$~]", r"\\\g<0>", single_line), quote=False)


def _escape_frame(frame: pd.DataFrame, escape_text: Callable[[str], str]) -> pd.DataFrame:
    """Apply `escape_text` to every non-numeric label, level name and cell."""

    def escape_value(value: Any) -> Any:
        if isinstance(value, str | tuple | pd.Interval):
            return escape_text(escape_control_characters(str(value)))
        return value

    escaped = frame.map(escape_value).rename(index=escape_value, columns=escape_value)
    return escaped.rename_axis(index=escape_value, columns=escape_value)


def render_latex(
    table: FormattedTable,
    caption: str | None = None,
    label: str | None = None,
    position: str = "htbp",
) -> str:
    """Render a booktabs table. `caption`, `label` and `position` are LaTeX, and not escaped."""

    def render_cell(text: str, padding: str, is_numeric: bool) -> str:
        text = _escape_latex(text).replace("-", "$-$") if is_numeric else _escape_latex(text)
        return text + (f"\\phantom{{{padding}}}" if padding else "")

    def render_header(text: str, is_numeric: bool) -> str:
        lines = wrap(text, _LATEX_HEADER_WIDTH, break_long_words=False)
        if is_numeric and len(lines) > 1:
            return f"\\shortstack[r]{{{r' \\ '.join(map(_escape_latex, lines))}}}"
        return _escape_latex(text)

    rows = [
        map(render_cell, row, padding, table.is_numeric, strict=True)
        for row, padding in zip(table.rows, table.compute_padding(), strict=True)
    ]
    is_wide = len(table.headers) > _MAX_FULL_SIZE_COLUMNS
    alignment = "".join("r" if is_numeric else "l" for is_numeric in table.is_numeric)
    lines = [
        f"\\begin{{table}}[{position}]",
        r"\centering" + (r"\footnotesize\setlength{\tabcolsep}{3pt}" if is_wide else ""),
        f"\\caption{{{_escape_latex(table.title) if caption is None else caption}}}",
        *([f"\\label{{{label}}}"] if label is not None else []),
        r"\medskip",
        f"\\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(render_header, table.headers, table.is_numeric, strict=True)) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if table.notes:
        notes = " ".join(map(_escape_latex, table.notes))
        lines.append(f"\\par\\medskip\\parbox{{\\linewidth}}{{\\footnotesize {notes}}}")
    return "\n".join([*lines, r"\end{table}", ""])


def render_pandas_latex(frame: pd.DataFrame, options: dict[str, Any]) -> str:
    """Render with `DataFrame.to_latex`, escaping by default."""
    defaults = {"escape": True, "float_format": format_number, "na_rep": ""}
    return frame.to_latex(**defaults | options)


def render_html(table: FormattedTable) -> str:
    """Render a `<table>` element, followed by a paragraph for each note."""

    def render_cell(tag: str, text: str, is_numeric: bool, padding: str = "") -> str:
        hidden = f'<span style="visibility: hidden">{padding}</span>' if padding else ""
        style = f"text-align: {'right' if is_numeric else 'left'}; padding: 0 .5em"
        return f'<{tag} style="{style}">{escape(text)}{hidden}</{tag}>'

    header_row = "".join(
        render_cell("th", *header) for header in zip(table.headers, table.is_numeric, strict=True)
    )
    rows = (
        "".join(
            render_cell("td", *cell) for cell in zip(row, table.is_numeric, padding, strict=True)
        )
        for row, padding in zip(table.rows, table.compute_padding(), strict=True)
    )
    return "\n".join(
        [
            f'<table class="{NO_MATH_CLASSES}" style="font-variant-numeric: tabular-nums">',
            f"<caption>{escape(table.title)}</caption>",
            f"<thead><tr>{header_row}</tr></thead>",
            "<tbody>",
            *(f"<tr>{row}</tr>" for row in rows),
            "</tbody>",
            "</table>",
            *(f'<p class="note {NO_MATH_CLASSES}">{escape(note)}</p>' for note in table.notes),
            "",
        ]
    )


def render_markdown(table: FormattedTable) -> str:
    """Render a pipe table between its title and its notes."""
    from tabulate import tabulate

    rows = [
        [
            cell if is_numeric else _escape_markdown(cell)
            for cell, is_numeric in zip(row, table.is_numeric, strict=True)
        ]
        for row in table.rows
    ]
    body = tabulate(
        rows,
        list(map(_escape_markdown, table.headers)),
        "pipe",
        colalign=["right" if is_numeric else "left" for is_numeric in table.is_numeric],
        disable_numparse=True,
    )
    title = f"**{_escape_markdown(table.title)}**"
    return "\n\n".join([title, body, *map(_escape_markdown, table.notes)]) + "\n"


def render_pandas_markdown(frame: pd.DataFrame, options: dict[str, Any]) -> str:
    """Render with `DataFrame.to_markdown`, which escapes nothing itself."""
    if options.get("index", True) and frame.index.dtype.kind == "O":
        # tabulate would print a MultiIndex key by its repr, and the label "1e3" as 1000.
        frame = frame.set_axis(frame.index.to_flat_index())
        options = {"disable_numparse": [0]} | options
    # tabulate escapes its HTML and LaTeX formats.
    if "html" not in (table_format := str(options.get("tablefmt"))) and "latex" not in table_format:
        frame = _escape_frame(frame, _escape_markdown)
    return frame.to_markdown(**options)


def render_docx(table: FormattedTable) -> bytes:
    """Render a Word document with the title, the table and the notes."""
    import docx
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Pt

    document = docx.Document()
    document.add_paragraph(table.title, "Caption")
    grid = document.add_table(0, len(table.headers), "Light Shading")
    # A figure space has the width of a digit, and a punctuation space that of a decimal point.
    spaces = str.maketrans({"0": "\u2007", ".": "\u2008", ")": "\u2008"})
    padded_rows = [
        [text + suffix.translate(spaces) for text, suffix in zip(row, padding, strict=True)]
        for row, padding in zip(table.rows, table.compute_padding(), strict=True)
    ]
    font_size = Pt(8 if len(table.headers) > _MAX_FULL_SIZE_COLUMNS else 10)
    alignments = [
        WD_ALIGN_PARAGRAPH.RIGHT if is_numeric else WD_ALIGN_PARAGRAPH.LEFT
        for is_numeric in table.is_numeric
    ]
    for row in (table.headers, *padded_rows):
        for cell, text, alignment in zip(grid.add_row().cells, row, alignments, strict=True):
            paragraph = cell.paragraphs[0]
            paragraph.alignment = alignment
            paragraph.add_run(text).font.size = font_size
    for note in table.notes:
        document.add_paragraph().add_run(note).font.size = Pt(9)
    buffer = BytesIO()
    document.save(buffer)
    return buffer.getvalue()
