"""Export of a table to a worksheet, in which text is never interpreted as a formula."""

import os
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.formats.excel import ExcelCell, ExcelFormatter

from pstrat.results.files import write_output
from pstrat.results.printing import FormattedTable, escape_control_characters

#: The options of `DataFrame.to_excel` that place the cells. The others format them.
_PLACEMENT_DEFAULTS = {"sheet_name": "Sheet1", "startrow": 0, "startcol": 0, "freeze_panes": None}
_BOLD = {"font": {"bold": True}}
_MIN_COLUMN_WIDTH = 12


class _SheetFormatter(ExcelFormatter):
    """pandas' formatter, with the title and notes added to its cells.

    One write must hold them all, because a writer in append mode replaces or rejects an existing
    sheet.
    """

    def __init__(
        self, frame: pd.DataFrame, table: FormattedTable, use_pandas_layout: bool, **options: Any
    ) -> None:
        columns = options.pop("columns", None)
        super().__init__(frame, cols=columns, **{"merge_cells": True} | options)
        if use_pandas_layout:
            self.cells = list(super().get_formatted_cells())
            footer = [table.title, *table.notes]
        else:
            self.cells = list(self._generate_report_cells(table))
            footer = table.notes
        footer_row = max((cell.row for cell in self.cells), default=0) + 2
        self.cells += [ExcelCell(row, 0, text) for row, text in enumerate(footer, footer_row)]
        for cell in self.cells:
            if isinstance(cell.val, str):
                cell.val = escape_control_characters(cell.val)

    def _generate_report_cells(self, table: FormattedTable) -> Iterator[ExcelCell]:
        """Yield the title, the printed headers, and each row's labels and unrounded values."""
        values = self.df[table.columns].itertuples(index=False, name=None)
        body = [
            [*row[: table.n_index_levels], *map(self._format_value, row_values)]
            for row, row_values in zip(table.rows, values, strict=True)
        ]
        for row_index, row in enumerate([[table.title], table.headers, *body]):
            for column_index, value in enumerate(row):
                yield ExcelCell(row_index, column_index, value, _BOLD if row_index < 2 else None)

    def get_formatted_cells(self) -> list[ExcelCell]:
        return self.cells


def write_excel(
    frame: pd.DataFrame, table: FormattedTable, destination: Any, options: dict[str, Any]
) -> None:
    """Write to a path, a binary file or a `pandas.ExcelWriter`, with `to_excel`'s `options`."""
    options = dict(options)
    engine, engine_kwargs = options.pop("engine", None), options.pop("engine_kwargs", None)
    if isinstance(destination, pd.ExcelWriter):
        _write_sheet(frame, table, destination, options)
        return
    is_ods = isinstance(destination, str | os.PathLike) and Path(destination).suffix == ".ods"
    buffer = BytesIO()
    engine = engine or ("odf" if is_ods else "openpyxl")
    writer = pd.ExcelWriter(buffer, engine, engine_kwargs=engine_kwargs)
    _write_sheet(frame, table, writer, options)
    writer.close()
    write_output(destination, buffer.getvalue())


def _write_sheet(
    frame: pd.DataFrame, table: FormattedTable, writer: pd.ExcelWriter, options: dict[str, Any]
) -> None:
    use_pandas_layout = bool(options.keys() - {"sheet_name"})
    placement = {name: options.pop(name, value) for name, value in _PLACEMENT_DEFAULTS.items()}
    formatter = _SheetFormatter(frame, table, use_pandas_layout, **options)
    sheet_name, previous_names = placement["sheet_name"], set(writer.sheets)
    if writer.engine == "xlsxwriter":
        sheet = writer.sheets.get(sheet_name) or writer.book.add_worksheet(sheet_name)
        # The handler must not outlive this table, or the caller's own formulas would become text.
        previous_handlers = dict(sheet.write_handlers)
        sheet.add_write_handler(str, _write_xlsxwriter_text)
        try:
            formatter.write(writer, **placement)
        finally:
            sheet.write_handlers = previous_handlers
        return
    formatter.write(writer, **placement)
    if writer.engine != "openpyxl":
        return
    # With if_sheet_exists="new", the writer chooses another name.
    sheet = writer.sheets[next(iter(writer.sheets.keys() - previous_names), sheet_name)]
    for cell in formatter.cells:
        # openpyxl stores "=1+1" as a formula, and "#N/A" as an error.
        if isinstance(cell.val, str) and cell.val.startswith(("=", "#")):
            row, column = placement["startrow"] + cell.row, placement["startcol"] + cell.col
            sheet.cell(row + 1, column + 1).data_type = "s"
    if not use_pandas_layout:
        _fit_column_widths(sheet, table)


def _write_xlsxwriter_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> Any:
    """Write `text` as a string. Returning None leaves an empty string to XlsxWriter."""
    return sheet.write_string(row, column, text, *style) if text else None


def _fit_column_widths(sheet: Any, table: FormattedTable) -> None:
    from openpyxl.utils import get_column_letter

    for number, texts in enumerate(zip(table.headers, *table.rows, strict=True), 1):
        width = max(_MIN_COLUMN_WIDTH, 2 + max(map(len, texts)))
        sheet.column_dimensions[get_column_letter(number)].width = width
