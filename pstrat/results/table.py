"""The result table: a DataFrame with a title, alerts, notes, a plot and export methods."""

from collections.abc import Callable, Sequence
from copy import copy
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from pstrat.results import export
from pstrat.results.files import write_output
from pstrat.results.printing import FormattedTable, format_frame

_MAX_DISPLAY_ROWS = 60


class Table(pd.DataFrame):
    """A result as a DataFrame. Slicing or transforming it returns a plain DataFrame.

    Parameters
    ----------
    frame : DataFrame
        The values.
    title : str
        The caption. It is kept as the attribute `title`.
    draw : callable
        `draw(table, **options)` plots the table and returns the matplotlib Axes.
    alerts : sequence of str, default ()
        Warnings about the validity of the result, printed first. Kept as the tuple `alerts`.
    notes : sequence of str, default ()
        Remarks printed below the table. Kept as the tuple `notes`.

    Examples
    --------
    >>> import pstrat as ps
    >>> study = ps.simulation.simulate("C", random_seed=1)
    >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
    >>> table.title
    'Estimates, with 95% intervals'
    """

    _metadata: ClassVar[list[str]] = ["title", "alerts", "notes", "_draw"]

    def __init__(
        self,
        frame: pd.DataFrame,
        *,
        title: str,
        draw: Callable[..., Any],
        alerts: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(frame)
        self.title, self.alerts, self.notes = title, tuple(alerts), tuple(notes)
        self._draw = draw

    def plot(self, **options: Any) -> Any:
        """Plot the table.

        Parameters
        ----------
        **options
            Options of this table's plot. A plot with one panel accepts `ax`, the Axes to draw on.

        Returns
        -------
        matplotlib.axes.Axes, or an ndarray of Axes for a plot with several panels

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> [label.get_text() for label in table.plot().get_yticklabels()]
        ['2SLS']
        """
        from matplotlib import rcParams

        # A "$" in a user's label must not start mathtext. rc_context is unsuitable, because it
        # would also revert the configuration that Jupyter applies at a notebook's first figure.
        previous_setting, rcParams["text.parse_math"] = rcParams["text.parse_math"], False
        try:
            axes = self._draw(self, **options)
            # Tick labels are otherwise created at render time, after the setting is restored.
            for panel in np.ravel(axes):
                panel.get_xticklabels(), panel.get_yticklabels()
        finally:
            rcParams["text.parse_math"] = previous_setting
        return axes

    def _format_cells(self, errors: str) -> FormattedTable:
        frame = pd.DataFrame(self)
        return FormattedTable.from_frame(frame, self.title, self.alerts, self.notes, errors)

    def to_latex(self, buf: Any = None, *, errors: str = "column", **options: Any) -> Any:
        """Export as a LaTeX table with a caption and notes. It needs the booktabs package.

        Parameters
        ----------
        buf : str, path-like or text file, optional
            The destination. A path is written atomically.
        errors : {"column", "parentheses"}, default "column"
            Whether standard errors have a column, or stand in parentheses below the estimates.
        **options
            `caption`, `label` and `position`, as LaTeX source. Any other option of
            `DataFrame.to_latex` selects pandas' layout, which has no title or notes.

        Returns
        -------
        str or None
            The text if `buf` is None.

        Raises
        ------
        ValueError
            If `errors` is not one of its two values.
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> "{tab:main}" in table.to_latex(label="tab:main")
        True
        """
        encoding = options.pop("encoding", None)
        if options.keys() - {"caption", "label", "position"}:
            text = export.render_pandas_latex(pd.DataFrame(self), options)
        else:
            text = export.render_latex(self._format_cells(errors), **options)
        return _write_or_return(text, buf, encoding)

    def to_html(self, buf: Any = None, *, errors: str = "column", **options: Any) -> Any:
        """Export as an HTML table with a caption and notes.

        Parameters
        ----------
        buf : str, path-like or text file, optional
            The destination. A path is written atomically.
        errors : {"column", "parentheses"}, default "column"
            Whether standard errors have a column, or stand in parentheses below the estimates.
        **options
            Any option of `DataFrame.to_html` selects pandas' layout, which has no title or notes.

        Returns
        -------
        str or None
            The text if `buf` is None.

        Raises
        ------
        ValueError
            If `errors` is not one of its two values.
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> table.to_html().splitlines()[1]
        '<caption>Estimates, with 95% intervals</caption>'
        """
        encoding = options.pop("encoding", None)
        if options:
            text = super().to_html(**options)
        else:
            text = export.render_html(self._format_cells(errors))
        return _write_or_return(text, buf, encoding)

    def to_markdown(self, buf: Any = None, *, errors: str = "column", **options: Any) -> Any:
        """Export as a Markdown table with a title and notes.

        Parameters
        ----------
        buf : str, path-like or text file, optional
            The destination. A path is written atomically.
        errors : {"column", "parentheses"}, default "column"
            Whether standard errors have a column, or stand in parentheses below the estimates.
        **options
            `mode="a"` appends to the file at `buf`. Any other option of `DataFrame.to_markdown`
            selects pandas' layout, which has no title or notes.

        Returns
        -------
        str or None
            The text if `buf` is None.

        Raises
        ------
        ValueError
            If `errors` is not one of its two values.
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> table.to_markdown().splitlines()[0]
        '**Estimates, with 95% intervals**'
        """
        mode = options.pop("mode", "w")
        if mode not in ("w", "wt", "a", "at"):
            raise ValueError(f"mode must be 'w' or 'a'; got {mode!r}.")
        if options:
            text = export.render_pandas_markdown(pd.DataFrame(self), options)
        else:
            text = export.render_markdown(self._format_cells(errors))
        if "a" in mode and isinstance(buf, str | PathLike) and Path(buf).expanduser().is_file():
            write_output(buf, Path(buf).expanduser().read_bytes() + text.encode())
            return None
        return _write_or_return(text, buf)

    def to_docx(self, path: str | PathLike[str], *, errors: str = "column") -> None:
        """Export as a Word document with a title and notes.

        Parameters
        ----------
        path : str or path-like
            The destination, which is written atomically.
        errors : {"column", "parentheses"}, default "column"
            Whether standard errors have a column, or stand in parentheses below the estimates.

        Raises
        ------
        ValueError
            If `errors` is not one of its two values.
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> with TemporaryDirectory() as directory:
        ...     table.to_docx(f"{directory}/table.docx", errors="parentheses")
        """
        write_output(path, export.render_docx(self._format_cells(errors)))

    def to_excel(self, excel_writer: Any, **options: Any) -> None:
        """Export as a worksheet with the title, the notes and unrounded values.

        Labels are stored as text, and never as formulas.

        Parameters
        ----------
        excel_writer : str, path-like, binary file or pandas.ExcelWriter
            The destination. A path is written atomically.
        **options
            `sheet_name`, `engine` and `engine_kwargs`. Any other option of `DataFrame.to_excel`
            selects pandas' layout, with the title and notes below the table.

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Examples
        --------
        >>> from io import BytesIO
        >>> import pandas as pd
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> table.to_excel(workbook := BytesIO())
        >>> pd.read_excel(workbook, header=1, index_col=0).columns[0]
        'Estimate'
        """
        from pstrat.results.excel import write_excel

        write_excel(pd.DataFrame(self), self._format_cells("column"), excel_writer, options)

    def __deepcopy__(self, memo: Any = None) -> Table:
        table = object.__new__(type(self))
        pd.DataFrame.__init__(table, self.copy())
        for name in (*self._metadata, "attrs"):
            setattr(table, name, copy(getattr(self, name)))
        return table

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        warnings = [f"WARNING: {alert}" for alert in self.alerts]
        body = format_frame(self).to_string(max_rows=_MAX_DISPLAY_ROWS)
        return "\n".join([*warnings, self.title, body, *self.notes])

    def _repr_html_(self) -> str:
        return self.html()

    def html(self, max_rows: int | None = _MAX_DISPLAY_ROWS) -> str:
        """Render the table as a notebook displays it, with its alerts, title and notes.

        Parameters
        ----------
        max_rows : int or None, default 60
            The number of rows above which the table is truncated. None shows every row.

        Returns
        -------
        str
            A `<div>` element.

        Examples
        --------
        >>> import pstrat as ps
        >>> study = ps.simulation.simulate("C", random_seed=1)
        >>> table = ps.compare({"2SLS": ps.tsls(study.data, **study.roles)})
        >>> "<th>2SLS</th>" in table.html()
        True
        """
        return "\n".join(
            [
                f'<div class="{export.NO_MATH_CLASSES}">',
                *(f'<p class="alert"><b>Warning:</b> {escape(alert)}</p>' for alert in self.alerts),
                f"<p><b>{escape(self.title)}</b></p>",
                format_frame(self).to_html(max_rows=max_rows, border=0),
                *(f'<p class="note">{escape(note)}</p>' for note in self.notes),
                "</div>",
            ]
        )


def _write_or_return(text: str, destination: Any, encoding: str | None = None) -> str | None:
    """Write `text` to `destination`, or return it if `destination` is None."""
    if destination is None:
        return text
    write_output(destination, text, encoding)
    return None
