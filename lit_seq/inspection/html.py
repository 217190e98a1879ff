"""Render a report as one HTML file without scripts or external resources."""

from collections.abc import Sequence
from importlib.util import find_spec
from io import StringIO
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lit_seq.core.escaping import escape_unprintable
from lit_seq.inspection.elements import Element, Histogram, StackedChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENVIRONMENT = Environment(
    loader=PackageLoader("lit_seq.inspection"),
    autoescape=True,
    finalize=lambda value: value if isinstance(value, Markup) else escape_unprintable(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

# Text is written as text. Tick marks and clip paths are omitted, because the SVG refers to them by URL.
_PLOT_STYLE = {"svg.fonttype": "none", "font.size": 8, "xtick.major.size": 0, "xtick.major.pad": 14}
_STACK_COLORS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2", "#edc948", "#9c755f")


def render_html(elements: Sequence[Element]) -> str:
    """Return the page of ``elements``, title first. Without matplotlib, each plot is only a table."""
    return _ENVIRONMENT.get_template("report.html.jinja").render(
        elements=elements,
        can_plot=bool(find_spec("matplotlib")),
        plot_histogram=_plot_histogram,
        plot_stack=_plot_stack,
        colors=_STACK_COLORS,
    )


def _plot_histogram(histogram: Histogram) -> Markup:
    """Return an SVG element. Bins have equal widths, so the axis is logarithmic if their edges are."""
    from matplotlib import figure, style

    edges, counts, positions = histogram.edges, histogram.counts, np.arange(len(histogram.edges))
    # A bucket includes the length at its edge, so it ends where the next length begins.
    stops = [edge + 1 for edge in histogram.bucket_edges if edges[0] <= edge < edges[-1]]
    with style.context(_PLOT_STYLE, after_reset=True):
        plot = figure.Figure(figsize=(9, 2.1))
        axes = plot.add_axes((0.02, 0.16, 0.96, 0.72), frameon=False, yticks=[], xmargin=0.01)
        axes.bar_label(axes.bar(positions[1:] - 0.5, counts, 0.96, clip_on=False), fmt="{:,.0f}", padding=2)
        axes.set_xticks(positions, [f"{edge:,}" for edge in edges])
        marks = np.interp(stops, edges, positions)
        axes.vlines(marks, -0.09, -0.02, "C1", transform=axes.get_xaxis_transform(), clip_on=False)
        return _export_svg(plot)


def _plot_stack(chart: StackedChart) -> Markup:
    """Return an SVG element with the fractions, and below them the tokens of a step. It has no legend."""
    from matplotlib import figure, style, ticker

    tops = np.cumsum(chart.fractions, axis=1).T
    with style.context(_PLOT_STYLE | {"xtick.major.pad": 4, "ytick.major.size": 0}, after_reset=True):
        plot = figure.Figure(figsize=(9, 3.2), layout="constrained")
        upper, lower = plot.subplots(2, sharex=True, height_ratios=[3, 1], subplot_kw={"frameon": False})
        for top, bottom, color in zip(tops, [0, *tops], cycle(_STACK_COLORS)):
            upper.stairs(top, chart.edges, baseline=bottom, fill=True, color=color, clip_on=False)
        upper.vlines(chart.phase_starts, 0, 1.04, "gray", "dashed", clip_on=False)
        upper.set(xlim=(0, chart.edges[-1]), ylim=(0, 1), ylabel="of tokens")
        upper.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        lower.stairs(chart.tokens_per_step, chart.edges, fill=True, color="darkgray", clip_on=False)
        lower.set(xlabel="step", ylabel="tokens/step")
        lower.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        lower.xaxis.set_major_formatter("{x:,.0f}")
        lower.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        return _export_svg(plot)


def _export_svg(plot: "Figure") -> Markup:
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    plot.savefig(svg := StringIO(), format="svg", transparent=True, metadata=metadata)
    return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])  # without the XML prolog
