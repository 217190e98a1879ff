"""Render a report in the terminal. Every string is passed to rich as a `Text`, so no markup is parsed."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import IO

from lit_seq.core.escaping import escape_unprintable
from lit_seq.inspection import elements
from lit_seq.inspection.elements import Element, Span, Style

try:
    from rich import box
    from rich.bar import Bar
    from rich.console import Console, Group, RenderableType
    from rich.padding import Padding
    from rich.rule import Rule
    from rich.table import Column, Table
    from rich.text import Text
except ModuleNotFoundError as error:
    raise ImportError(
        'Printing a report needs rich: pip install ".[inspect]". Saving it as .html or .json does not.'
    ) from error

_STYLES: dict[Style, str] = {
    "masked": "black on yellow",
    "replaced": "black on magenta",
    "kept": "black on green",
    "target": "underline",
    "unknown": "red",
    "special": "cyan",
    "plain": "",
    "secondary": "dim",
    "warning": "bold yellow",
}
_MAX_LABEL_WIDTH = 48
_STACK_WIDTH = 25
_STACK_GLYPHS = "█░▓▒"  # neighbours differ even without colour
_STACK_COLORS = ("blue", "yellow", "green", "red", "magenta", "cyan", "white")
_MAX_FRACTION_COLUMNS = 4


def print_elements(report: Iterable[Element], file: IO[str] | None, width: int | None) -> None:
    """Print the elements of ``report`` to ``file`` in ``width`` columns. None selects the terminal's."""
    console = Console(file=file, width=width)
    for index, element in enumerate(report):
        if index and isinstance(element, elements.Heading | elements.Table):
            console.line()
        console.print(_render_element(element))


def _render_element(element: Element) -> RenderableType:
    match element:
        case elements.Heading(text, 2):
            return Rule(_render_text(text, "bold"), align="left", style="cyan")
        case elements.Heading(text, _):
            return _render_text(text, "bold")
        case elements.Paragraph(spans):
            return _render_spans(spans)
        case elements.KeyValueList(pairs):
            return _render_pairs((key, _render_text(value)) for key, value in pairs)
        case elements.Table():
            return _render_table(element)
        case elements.Histogram():
            return _render_bar_chart(element.to_bar_chart())
        case elements.BarChart():
            return _render_bar_chart(element)
        case elements.StackedChart():
            return _render_stacked_chart(element)
        case elements.Excerpt(caption, entries):
            grid = _render_pairs((name, _render_spans(spans)) for name, spans in entries)
            return Group(_render_text(caption, "blue"), Padding.indent(grid, 2))


def _render_text(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style, overflow="fold")


def _render_spans(spans: Iterable[Span]) -> Text:
    pieces = ((escape_unprintable(text), _STYLES[style]) for text, style in spans)
    return Text.assemble(*pieces, overflow="fold")


def _render_pairs(pairs: Iterable[tuple[str, Text]]) -> Table:
    grid = Table.grid(Column(style="dim", no_wrap=True, max_width=_MAX_LABEL_WIDTH), Column(), padding=(0, 2))
    for key, value in pairs:
        grid.add_row(_render_text(key), value)
    return grid


def _render_table(element: elements.Table) -> Table:
    # In a narrow terminal, the names wrap and the numbers do not.
    first, *others = map(_render_text, element.header)
    columns = Column(first), *(Column(name, justify="right", no_wrap=True) for name in others)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in element.rows:
        table.add_row(*map(_render_text, row))
    return table


def _render_bar_chart(chart: elements.BarChart) -> Table:
    columns = Column(justify="right", max_width=_MAX_LABEL_WIDTH), Column(ratio=1)
    grid = Table.grid(*columns, Column(justify="right", no_wrap=True), padding=(0, 1), expand=True)
    if chart.header:
        grid.add_row(*map(_render_text, chart.header), style="dim")
    max_value = max(value for _, value, _ in chart.rows) or 1
    for label, value, cells in chart.rows:
        grid.add_row(_render_text(label), Bar(max_value, 0, value, color="cyan"), *map(_render_text, cells))
    return grid


def _render_stacked_chart(chart: elements.StackedChart) -> Group:
    def render_cells(corpus: int, width: int) -> tuple[str, str]:
        return _STACK_GLYPHS[corpus % len(_STACK_GLYPHS)] * width, _STACK_COLORS[corpus % len(_STACK_COLORS)]

    header, rows = chart.to_table()
    column_count = len(header) if len(chart.names) <= _MAX_FRACTION_COLUMNS else 2
    table = _render_table(elements.Table(header[:column_count], []))
    table.add_column(no_wrap=True)
    for row, fractions in zip(rows, chart.fractions, strict=True):
        edges = (round(_STACK_WIDTH * total) for total in accumulate(fractions, initial=0))
        cells = (render_cells(corpus, stop - start) for corpus, (start, stop) in enumerate(pairwise(edges)))
        table.add_row(*map(_render_text, row[:column_count]), Text.assemble(*cells))
    legend = (
        Text.assemble(render_cells(corpus, 2), " ", _render_text(name))
        for corpus, name in enumerate(chart.names)
    )
    return Group(Text("   ").join(legend), table)
