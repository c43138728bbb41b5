"""Tables, plots and the report."""

import copy
import io
import pickle
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import pstrat as ps
from pstrat.results.printing import format_frame

# Matplotlib raises an error if it parses this as mathtext.
SPECIAL_CHARACTERS = '$\\bad{ <b>"5%_&" $'


@pytest.fixture(scope="module")
def special_character_fit(fit_model, data):
    rows = data.head(400).replace({"region": {"south": f"south {SPECIAL_CHARACTERS}"}})
    names = {name: f"{name} {SPECIAL_CHARACTERS}" for name in ("y", "x", "region")}
    rows = rows.rename(columns=names)
    return fit_model(rows, [names["x"], names["region"]], outcome=names["y"], draws=40)


@pytest.mark.parametrize(
    "build_table",
    [
        lambda fit: fit.effect(f"x {SPECIAL_CHARACTERS}"),
        lambda fit: fit.effect(f"region {SPECIAL_CHARACTERS}"),
        lambda fit: fit.effect(f"region {SPECIAL_CHARACTERS}", contrasts=True),
        lambda fit: fit.effect_tree(),
        lambda fit: fit.importance(),
        lambda fit: fit.profile(),
        lambda fit: ps.compare({SPECIAL_CHARACTERS: fit}),
    ],
)
def test_special_characters_are_escaped(special_character_fit, build_table):
    table = build_table(special_character_fit)
    figure = table.plot().figure
    figure.savefig(io.BytesIO(), dpi=30)
    assert any(
        SPECIAL_CHARACTERS in text.get_text().replace("\n", " ") for text in figure.findobj(Text)
    )
    assert SPECIAL_CHARACTERS in repr(table)
    assert '<b>"5' not in table._repr_html_() and "&lt;b&gt;" in table._repr_html_()
    latex = table.to_latex()
    assert r"5\%\_\&" in latex and "5%" not in latex and "_" not in latex.replace(r"\_", "")


def test_report_is_self_contained_and_shows_the_estimates(special_character_fit, tmp_path):
    class PageParser(HTMLParser):
        def __init__(self, text):
            super().__init__()
            self.links, self.text = [], []
            self.feed(text)

        def handle_starttag(self, tag, attributes):
            self.links += [value for name, value in attributes if name in ("src", "href")]

        def handle_data(self, text):
            self.text.append(text)

    special_character_fit.report(tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = PageParser(source)
    assert len(page.links) > 8 and all(link.startswith("data:") for link in page.links)
    assert (
        f"region {SPECIAL_CHARACTERS}[south {SPECIAL_CHARACTERS}]" in page.text
        and '<b>"5' not in source
    )
    assert format_frame(special_character_fit.summary()).estimate["LATE"] in page.text
    assert sum("not converged" in text for text in page.text) == 1


def test_latex_escapes_brackets_and_comparisons(continuous_fit, tmp_path):
    table = continuous_fit.effect("region")
    table.index = ["[east]", "north", "south"]
    table.to_latex(tmp_path / "table.tex")
    assert "\n{[}east] & " in (tmp_path / "table.tex").read_text()
    assert "x $<$= " in continuous_fit.effect_tree().to_latex()


def test_single_point_curve_is_drawn_as_an_interval(continuous_fit):
    table = continuous_fit.sensitivity(0.1)
    [bar] = table.plot().collections[0].get_segments()
    assert bar[:, 1].tolist() == table[["lower", "upper"]].iloc[0].tolist()


def test_plots_show_the_table_values(continuous_fit, data):
    table = continuous_fit.effect("region")
    ax = table.plot()
    assert ax.lines[0].get_xdata().tolist() == table.estimate.tolist()
    assert [label.get_text() for label in ax.get_yticklabels()] == table.index.tolist()
    assert continuous_fit.sensitivity().plot(ax=ax) is ax
    transported = continuous_fit.transport(data.head(50))
    for transport_table in (transported.coverage(), transported.sensitivity()):
        transport_table.plot().figure.canvas.draw()


def test_table_behaves_as_a_dataframe(continuous_fit):
    table = continuous_fit.effect("region")
    derived = [table.T, table.round(1), table[table.lower > 2], table.reset_index(), table * 2]
    derived += [pd.concat([table, table]), table.groupby("n_obs").mean(), table.copy()]
    assert {type(frame) for frame in derived} == {pd.DataFrame}
    parsed = pd.read_csv(io.StringIO(table.to_csv()), index_col=0)
    assert np.allclose(parsed, table, rtol=1e-12) and parsed.index.equals(table.index)
    for duplicate in (pickle.loads(pickle.dumps(table)), copy.copy(table), copy.deepcopy(table)):
        assert repr(duplicate) == repr(table) and duplicate.plot().get_ylabel() == "region"
    duplicate.iloc[0, 0] = 99
    assert table.iloc[0, 0] != 99


def test_mixed_unit_columns_are_rounded_separately(fit_model, data):
    table = fit_model(data.assign(y=1e4 * data.y), draws=50).importance()
    probability_text = f"{table.complier_probability['x']:.3f}"
    assert float(probability_text) > 0.05
    for text in (repr(table), table.html(), table.to_markdown(), table.to_latex()):
        assert probability_text in text


def test_ranges_and_small_p_values_are_formatted(continuous_fit):
    assert (
        "0.45 to 0.5" in repr(continuous_fit.overlap())
        and "[0." not in continuous_fit.overlap().to_markdown()
    )
    assert "<0.001" in continuous_fit.balance().to_markdown()
