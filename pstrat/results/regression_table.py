"""A table with a column for each specification, and standard errors below the estimates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from pstrat.results import export
from pstrat.results.printing import FormattedTable, escape_control_characters
from pstrat.results.table import Table


class PrintedRow(NamedTuple):
    """One printed line.

    Attributes
    ----------
    label_position : int or None
        The position of the row whose label it shows.
    cells : tuple of str
    hidden_suffix : str
        The end of that label that is not printed, if the line stands for several rows.
    """

    label_position: int | None
    cells: tuple[str, ...]
    hidden_suffix: str = ""


@dataclass(frozen=True)
class _StarredTable(FormattedTable):
    def compute_padding(self) -> list[list[str]]:
        """Return suffixes that align each column's last digits, left of any stars."""
        star_counts = [
            max(cell.count("*") for cell in cells) for cells in zip(*self.rows, strict=True)
        ]

        def pad_cell(cell: str, star_count: int) -> str:
            # A star is about as wide as a digit, and a bracket as a parenthesis.
            if cell.endswith((")", "]")):
                return "0" * max(star_count - 1, 0)
            return "0" * (star_count - cell.count("*")) if star_count else ")"

        return [
            [
                "",
                *(
                    cell and pad_cell(cell, n)
                    for cell, n in zip(row[1:], star_counts[1:], strict=True)
                ),
            ]
            for row in self.rows
        ]


class RegressionTable(Table):
    """A `Table` in the layout of a journal's regression table.

    The frame holds unrounded numbers. `rename`, `set_axis` and `rename_axis` keep the layout, as
    does assigning to `index` or `columns`. Any other transformation returns a plain DataFrame.

    Parameters
    ----------
    frame : DataFrame
    printed_rows : sequence of PrintedRow
    results : dict
        The estimates behind the table. It is kept as the attribute `results`.
    **options
        The arguments of `Table`.
    """

    _metadata: ClassVar[list[str]] = [
        *Table._metadata,
        "results",
        "_printed_rows",
        "_printed_values",
    ]

    def __init__(
        self,
        frame: pd.DataFrame,
        *,
        printed_rows: Sequence[PrintedRow],
        results: dict[Any, Any],
        **options: Any,
    ) -> None:
        super().__init__(frame, **options)
        self.results, self._printed_rows = results, tuple(printed_rows)
        self._printed_values = frame.to_numpy(copy=True)

    def _copy_with_labels(self, frame: pd.DataFrame | None) -> RegressionTable | None:
        if frame is None:  # The labels were changed in place.
            return None
        table = self.__copy__()
        table.index, table.columns = frame.index, frame.columns
        return table

    def rename(self, *arguments: Any, **options: Any) -> Any:
        """Rename rows or columns as `DataFrame.rename` does, and keep the layout."""
        return self._copy_with_labels(super().rename(*arguments, **options))

    def set_axis(self, *arguments: Any, **options: Any) -> Any:
        """Replace the labels as `DataFrame.set_axis` does, and keep the layout."""
        return self._copy_with_labels(super().set_axis(*arguments, **options))

    def rename_axis(self, *arguments: Any, **options: Any) -> Any:
        """Name an axis as `DataFrame.rename_axis` does, and keep the layout."""
        return self._copy_with_labels(super().rename_axis(*arguments, **options))

    def _build_text(self, rows: Sequence[PrintedRow]) -> FormattedTable:
        def convert_to_text(values: Sequence[Any]) -> list[str]:
            return [escape_control_characters(str(value)) for value in values]

        labels = [
            "" if index is None else str(self.index[index]).removesuffix(suffix)
            for index, _, suffix in rows
        ]
        return _StarredTable(
            title=escape_control_characters(self.title),
            headers=convert_to_text([self.index.name or "", *self.columns]),
            rows=[convert_to_text([a, *row.cells]) for a, row in zip(labels, rows, strict=True)],
            columns=list(self.columns),
            n_index_levels=1,
            is_numeric=[False, *[True] * len(self.columns)],
            notes=convert_to_text([*(f"Warning: {alert}" for alert in self.alerts), *self.notes]),
        )

    @property
    def _is_edited(self) -> bool:
        """Whether values were changed in place, so that the printed cells are out of date."""
        values = self.to_numpy()
        return values.dtype != np.float64 or not np.array_equal(
            values, self._printed_values, equal_nan=True
        )

    def _format_cells(self, errors: str) -> FormattedTable:
        plain_table = super()._format_cells(errors)
        return plain_table if self._is_edited else self._build_text(self._printed_rows)

    def to_excel(self, excel_writer: Any, **options: Any) -> None:
        """Export as `Table.to_excel` does, with a labelled row for every unrounded number."""
        from pstrat.results.excel import write_excel

        rows = [PrintedRow(index, ("",) * len(self.columns)) for index in range(len(self))]
        write_excel(pd.DataFrame(self), self._build_text(rows), excel_writer, options)

    def html(self, max_rows: int | None = None) -> str:
        """Render the table as `to_html` does. It is never truncated, whatever `max_rows` is."""
        return export.render_html(self._format_cells("column"))

    def __repr__(self) -> str:
        table = self._format_cells("column")
        suffixes = [[""] * len(table.headers), *table.compute_padding()]
        lines = [
            [cell + " " * len(suffix) for cell, suffix in zip(row, padding, strict=True)]
            for row, padding in zip([table.headers, *table.rows], suffixes, strict=True)
        ]
        label_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        body = [
            "  ".join(
                [label.ljust(label_width), *map(str.rjust, cells, widths, strict=True)]
            ).rstrip()
            for label, *cells in lines
        ]
        return "\n".join([table.title, *body, *table.notes])
