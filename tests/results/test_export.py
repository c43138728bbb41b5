"""Exports keep users' labels as text, keep the alerts, and never damage an existing file."""

import errno
import os
from io import BytesIO, StringIO

import docx
import numpy as np
import openpyxl
import pandas as pd
import pytest

import pstrat as ps
from pstrat.results.files import write_atomically

LABELS = ["=1+1", "#N/A", "<b>a_b|c</b>", "1e3"]
ALERT = "The instrument is weak."


def build_table(labels=LABELS, index_name="=site_id", **extra_columns):
    columns = {"estimate": np.arange(len(labels)) + 1 / 3, "std_error": 0.25, **extra_columns}
    frame = pd.DataFrame(columns, pd.Index(labels, name=index_name))
    return ps.Table(frame, title="=Effects", draw=print, alerts=[ALERT], notes=["=A note."])


def read_cell_types(sheet):
    return {cell.value: cell.data_type for row in sheet.iter_rows() for cell in row}


def assert_labels_and_notes_are_text(sheet):
    cell_types = read_cell_types(sheet)
    for text in [*LABELS, "=site_id", "=Effects", "=A note.", f"Warning: {ALERT}"]:
        assert cell_types[text] == "s", text


def read_markdown_headers(table):
    header_line = table.to_markdown().splitlines()[2]
    return [cell.strip().replace("\\", "") for cell in header_line.split("|")[1:-1]]


EXCEL_OPTIONS = [{}, {"index": True}, {"startrow": 2, "startcol": 3, "float_format": "%.1f"}]


@pytest.mark.parametrize("options", EXCEL_OPTIONS)
def test_excel_path_has_text_labels_and_alerts(options, tmp_path):
    build_table().to_excel(tmp_path / "table.xlsx", **options)
    assert_labels_and_notes_are_text(openpyxl.load_workbook(tmp_path / "table.xlsx").active)


@pytest.mark.parametrize("options", EXCEL_OPTIONS)
@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
def test_excel_writer_has_text_labels_and_keeps_other_formulas(engine, options):
    pytest.importorskip(engine)
    with pd.ExcelWriter(buffer := BytesIO(), engine) as writer:
        pd.DataFrame(["=2+2"]).to_excel(writer, sheet_name="main", startcol=10)
        build_table().to_excel(writer, sheet_name="main", **options)
        pd.DataFrame(["=3+3"]).to_excel(writer, sheet_name="main", startcol=20)
    sheet = openpyxl.load_workbook(buffer)["main"]
    assert_labels_and_notes_are_text(sheet)
    assert read_cell_types(sheet)["=2+2"] == read_cell_types(sheet)["=3+3"] == "f"


@pytest.mark.parametrize("if_sheet_exists", ["new", "replace", "overlay"])
def test_excel_writer_in_append_mode_has_text_labels(if_sheet_exists, tmp_path):
    pd.DataFrame([1]).to_excel(path := tmp_path / "table.xlsx")
    with pd.ExcelWriter(path, "openpyxl", mode="a", if_sheet_exists=if_sheet_exists) as writer:
        build_table().to_excel(writer)
    assert_labels_and_notes_are_text(openpyxl.load_workbook(path).worksheets[-1])


def test_excel_options_keep_the_pandas_layout():
    table, options = build_table(["a", "b"], "site"), dict(columns=["estimate"], startrow=1)
    table.to_excel(actual := BytesIO(), **options)
    pd.DataFrame(table).to_excel(expected := BytesIO(), **options)
    assert pd.read_excel(actual, nrows=3).equals(pd.read_excel(expected))


def test_excel_stores_unrounded_missing_and_infinite_values():
    build_table(["a", "b"], upper=[np.inf, np.nan]).to_excel(buffer := BytesIO())
    rows = list(openpyxl.load_workbook(buffer).active.values)
    assert rows[2] == ("a", pytest.approx(1 / 3, rel=1e-14), 0.25, "inf")
    assert rows[3][3] is None


@pytest.mark.parametrize("options", [{}, {"index": True}, {"tablefmt": "github"}])
@pytest.mark.parametrize("n_levels", [1, 2])
def test_markdown_escapes_labels(options, n_levels):
    table = build_table(index_name="<i>", **{"<u>": "<s>"})
    if n_levels == 2:
        table.index = pd.MultiIndex.from_product([["y"], LABELS], names=["outcome", "<i>"])
    text = table.to_markdown(**options)
    assert r"&lt;b&gt;a\_b\|c" in text and "<" not in text


def test_markdown_keeps_labels_that_look_numeric():
    text = build_table(["007", "1e3"]).to_markdown(index=True)
    assert "007" in text and "1e3" in text


def test_markdown_appends_to_a_file(tmp_path):
    table, path = build_table(), tmp_path / "tables.md"
    table.to_markdown(path, mode="a")
    table.to_markdown(path, mode="a")
    assert path.read_text() == 2 * table.to_markdown()


def test_pandas_latex_layout_escapes_labels():
    assert r"=site\_id &" in build_table().to_latex(index=True)


@pytest.mark.parametrize("index_name", ["ess", "n_obs", "std_error", "group", "site_id", 0])
def test_index_header_is_the_users_column_name(index_name):
    assert read_markdown_headers(build_table(["a"], index_name))[0] == str(index_name)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("instrument low_dose", "instrument low_dose"),
        ("mRNA_responder", "mRNA_responder"),
        ("mean_low_dose", "Mean, arm low_dose"),
        ("p_value_low_dose", "p, arm low_dose"),
        ("std_difference_ess", "Std. difference, arm ess"),
        ("ess", "Effective draws"),
        ("tsls_std_error", "2SLS std. error"),
    ],
)
def test_column_header_keeps_the_users_label(column, expected):
    assert read_markdown_headers(build_table(["a"], **{column: 1.0}))[-1] == expected


@pytest.mark.parametrize("arm", ["ess", "night_shift", "p_value", "x_std_error"])
def test_arm_label_does_not_affect_rounding(arm):
    frame = pd.DataFrame({f"mean_{arm}": [0.000123]})
    assert "0.000123" in repr(ps.Table(frame, title="Balance", draw=print))


def test_control_characters_become_escape_sequences(tmp_path):
    table, expected = build_table(["a\x00\x1bb"], "c\x0b", verdict="d\x07"), r"a\x00\x1bb"
    for options in EXCEL_OPTIONS:
        table.to_excel(buffer := BytesIO(), **options)
        cell_values = read_cell_types(openpyxl.load_workbook(buffer).active).keys()
        assert {expected, r"c\x0b", r"d\x07"} <= cell_values
    table.to_docx(tmp_path / "table.docx")
    assert docx.Document(tmp_path / "table.docx").tables[0].cell(1, 0).text == expected
    for text in (table.to_latex(), table.to_html(), table.to_markdown()):
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("method", "options"),
    [("to_docx", {})]
    + [
        (method, options)
        for method in ("to_latex", "to_html", "to_markdown", "to_excel")
        for options in ({}, {"index": True})
    ],
)
def test_failed_write_keeps_the_existing_file(method, options, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "table").write_text("previous content")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"Could not write .*table: No space left"):
        getattr(build_table(), method)(path, **options)
    assert path.read_text() == "previous content" and list(tmp_path.iterdir()) == [path]


def test_text_export_writes_to_an_open_file():
    assert build_table().to_latex(buffer := StringIO()) is None
    assert buffer.getvalue() == build_table().to_latex()


def test_atomic_write_keeps_permissions_and_symbolic_links(tmp_path):
    (target := tmp_path / "target").touch(mode=0o600)
    (link := tmp_path / "link").symlink_to(target)
    write_atomically(link, b"content")
    assert link.is_symlink() and target.read_bytes() == b"content"
    assert target.stat().st_mode & 0o777 == 0o600


def test_atomic_write_does_not_replace_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"content")
        assert reader.read() == b"content" and path.is_fifo()
