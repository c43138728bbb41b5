"""One self-contained HTML page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from io import BytesIO
from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, Template

from pstrat import __version__
from pstrat.designs.estimand_attributes import describe_estimand_attributes
from pstrat.estimands.summary import Provenance
from pstrat.model.specification import ModelSpecification
from pstrat.report.counts import count_by_arm
from pstrat.report.equations import list_assumptions
from pstrat.report.page_tables import ColumnBlock, split_columns
from pstrat.results.printing import FormattedTable
from pstrat.results.table import Table

_AXIS_LABEL_WIDTH = 50
_TEMPLATE = """<!doctype html>
{% macro cell(tag, content) -%}
<{{ tag }}{% if content.classes %} class="{{ content.classes }}"{% endif %}>
{{- content.text }}</{{ tag }}>
{%- endmacro -%}
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 52em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word; }
h2 { margin-top: 2em; border-bottom: 1px solid #ddd; }
h2, .caption { break-after: avoid; }
.caption { font-weight: bold; }
.block { overflow-x: auto; margin-bottom: 1em; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .15em .6em; text-align: right; vertical-align: top; }
thead { border-bottom: 1px solid #888; }
thead th { vertical-align: bottom; }
tr { break-inside: avoid; }
tbody th, .text { text-align: left; }
tbody th { font-weight: normal; }
.long { overflow-wrap: anywhere; min-width: 9em; }
dl { display: grid; grid-template-columns: 11em minmax(0, 1fr); gap: .4em 1em; }
dt { font-weight: bold; }
dd { margin: 0; }
img { width: 100%; max-width: 44em; margin-top: 1em; }
pre { font-size: 13px; white-space: pre-wrap; }
.alert { background: #fdecea; border-left: 4px solid #c0392b; padding: .5em 1em; }
.note { color: #555; font-size: 14px; margin: .4em 0; }
@media screen and (max-width: 600px) { dl { grid-template-columns: minmax(0, 1fr); } }
@page { margin: 15mm; }
@media print {
  body { font-size: 13px; max-width: none; margin: 0; padding: 0; }
  table, pre, .note { font-size: 11px; }
  .block { overflow-x: visible; }
  img { max-height: 24cm; object-fit: contain; }
}
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p class="note">{{ provenance }}</p>
{% for alert in alerts %}<p class="alert"><b>Warning:</b> {{ alert }}</p>{% endfor %}
<h2>Estimand</h2>
<p>{{ estimand }} In the terms of ICH E9(R1):</p>
<dl>{% for name, sentences in attributes.items() %}
<dt>{{ name }}</dt>
<dd>{% for sentence in sentences %}<div>{{ sentence }}</div>{% endfor %}</dd>
{% endfor %}</dl>
<h2>Assumptions</h2>
<ul>{% for assumption in assumptions %}<li>{{ assumption }}</li>{% endfor %}</ul>
{% for heading, section in sections.items() %}
<section><h2>{{ heading }}</h2>
{% for alert in section.alerts %}<p class="alert"><b>Warning:</b> {{ alert }}</p>{% endfor %}
<p class="caption">{{ section.title }}</p>
{% for block in section.blocks %}<div class="block"><table>
<thead><tr>{% for header in block.headers %}{{ cell("th", header) }}{% endfor %}</tr></thead>
<tbody>{% for row in block.rows %}
<tr>{% for content in row -%}
{{ cell("th" if loop.index <= block.label_count else "td", content) }}
{%- endfor %}</tr>{% endfor %}
</tbody></table></div>
{% endfor %}
{% for note in section.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% if section.image -%}
<img alt="Plot: {{ heading }}" src="data:image/svg+xml;base64,{{ section.image }}">
{%- endif %}
</section>
{% endfor %}
<h2>Model</h2>
<pre>{{ model }}</pre>
</body>
</html>
"""


class _Section(NamedTuple):
    title: str
    blocks: list[ColumnBlock]
    notes: Sequence[str]
    alerts: Sequence[str] = ()
    image: str | None = None


@cache
def _compile_template() -> Template:
    return Environment(autoescape=True).from_string(_TEMPLATE)


def _encode_plot(table: Table) -> str:
    """Return the table's plot as base64-encoded SVG."""
    import matplotlib.pyplot as plt
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    with plt.ioff():
        figure, buffer = np.ravel(table.plot())[0].figure, BytesIO()
    plt.close(figure)
    for ax in figure.axes:  # matplotlib's own wrapping would parse a user's "$" as mathtext.
        for label in (ax.xaxis.label, ax.yaxis.label):
            label.set_text(fill(label.get_text(), _AXIS_LABEL_WIDTH))
    # savefig would draw the figure twice, the first time only for its layout.
    FigureCanvasSVG(figure).print_svg(buffer, metadata={"Date": None})
    return b64encode(buffer.getvalue()).decode()


def _split_frame(frame: pd.DataFrame) -> list[ColumnBlock]:
    return split_columns(FormattedTable.from_frame(pd.DataFrame(frame), "", (), (), "column"))


def _describe_provenance(provenance: Provenance | None) -> str:
    written_by = f"Report by pstrat {__version__}."
    if provenance is None:
        return f"{written_by} The fit's file records neither its version nor its random_seed."
    seed = f"random_seed={provenance.random_seed}"
    if provenance.random_seed is None:
        seed = "a random_seed that was not an integer, such as a Generator"
    fitted_by = f"Fitted by pstrat {provenance.version}, with {seed}."
    return fitted_by if provenance.version == __version__ else f"{fitted_by} {written_by}"


def render_page(
    specification: ModelSpecification,
    provenance: Provenance | None,
    tables: Mapping[str, Table],
    alerts: Sequence[str],
    model_text: str,
) -> str:
    """Render `tables` under their headings. All text is escaped."""
    design, study = specification.design, specification.study
    horizon = specification.layout.family.horizon
    sections = {
        "Rows and events": _Section(
            f"Unweighted counts, by the arm of {study.roles[study.arm_role]!r}",
            _split_frame(count_by_arm(design, study, horizon)),
            study.notes,
        )
    }
    for heading, table in tables.items():
        # The fit's own alerts appear once, at the top.
        table_alerts = [alert for alert in table.alerts if alert not in alerts]
        sections[heading] = _Section(
            table.title, _split_frame(table), table.notes, table_alerts, _encode_plot(table)
        )
    estimand = design.get_estimand_name(design.primary_contrast, study, horizon)
    return _compile_template().render(
        sections=sections,
        title=f"The effect of {study.roles['treatment']!r} on {study.roles['outcome']!r}",
        provenance=_describe_provenance(provenance),
        alerts=alerts,
        estimand=f"{estimand}: the average effect of {design.describe_estimand(study)}",
        attributes=describe_estimand_attributes(design, study, horizon),
        assumptions=list_assumptions(specification),
        model=model_text,
    )
