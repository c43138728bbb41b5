"""The layout of a table on the report's page. A wide one is split into blocks of columns."""

from typing import NamedTuple

from pstrat.results.printing import FormattedTable

#: Lengths in characters. The page's width is that of A4 at the print stylesheet's font size.
_PAGE_WIDTH, _CELL_PADDING = 94, 2
#: A longer word may break anywhere, and the stylesheet keeps its cell about this wide.
_MAX_WORD_LENGTH = 14
#: A column of row labels gets this width if it needs it, so that a label wraps over few lines.
_LABEL_WIDTH = 24


class PageCell(NamedTuple):
    """A cell's text, and its CSS classes: "text" is left-aligned, and "long" breaks its words."""

    text: str
    classes: str


class ColumnBlock(NamedTuple):
    """Columns that fit the page. Each row starts with `label_count` labels."""

    headers: list[PageCell]
    rows: list[list[PageCell]]
    label_count: int


def split_columns(table: FormattedTable) -> list[ColumnBlock]:
    """Split `table` into blocks that each fit the page and repeat the row labels."""
    label_indices = list(range(table.n_index_levels))
    widths = [_measure_column(table, index) for index in range(len(table.headers))]
    blocks = [label_indices.copy()]
    for index in range(table.n_index_levels, len(table.headers)):
        is_full = sum(widths[i] for i in [*blocks[-1], index]) > _PAGE_WIDTH
        if is_full and blocks[-1] != label_indices:
            blocks.append(label_indices.copy())
        blocks[-1].append(index)

    def build_cell(text: str, index: int, is_header: bool = False) -> PageCell:
        is_text = index >= table.n_index_levels and not table.is_numeric[index]
        is_left_aligned = is_text or (is_header and index < table.n_index_levels)
        can_break = is_header or not table.is_numeric[index]
        is_long = can_break and _measure_longest_word(text) > _MAX_WORD_LENGTH
        return PageCell(text, " ".join(["text"] * is_left_aligned + ["long"] * is_long))

    return [
        ColumnBlock(
            [build_cell(table.headers[index], index, is_header=True) for index in indices],
            [[build_cell(row[index], index) for index in indices] for row in table.rows],
            table.n_index_levels,
        )
        for indices in blocks
    ]


def _measure_longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


def _measure_column(table: FormattedTable, index: int) -> int:
    """Return the width that a column needs once its text is wrapped."""
    width = max((len(row[index]) for row in table.rows), default=0)
    if not table.is_numeric[index]:
        width = min(width, _LABEL_WIDTH if index < table.n_index_levels else _MAX_WORD_LENGTH)
    header_width = min(_measure_longest_word(table.headers[index]), _MAX_WORD_LENGTH)
    return max(width, header_width) + _CELL_PADDING
