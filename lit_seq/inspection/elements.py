"""The elements of a report, which `terminal` and `html` render.

No string in an element is markup. A renderer applies `escape_unprintable` to it, and then escapes it.
"""

from collections.abc import Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Literal, NamedTuple

from lit_seq.batching import Batching
from lit_seq.inspection.decoded_rows import Mark

type Style = Mark | Literal["secondary", "warning"]
type Span = tuple[str, Style]

_MAX_LISTED_EDGES = 4


class Heading(NamedTuple):
    """A heading. Level 1 is the title, and level 3 names a table or a plot."""

    text: str
    level: Literal[1, 2, 3] = 3


class Paragraph(NamedTuple):
    """A paragraph of styled text."""

    spans: Sequence[Span]


class KeyValueList(NamedTuple):
    """A list of (key, value) pairs."""

    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    """A table with names in its first column, and numbers in the others."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class BarChart(NamedTuple):
    """A table with a horizontal bar in each row, which is (label, value, cells after the bar)."""

    rows: Sequence[tuple[str, float, Sequence[str]]]
    header: Sequence[str] = ()


class Histogram(NamedTuple):
    """A histogram of lengths. Bin ``i`` counts those from ``edges[i]`` to ``edges[i + 1] - 1``."""

    edges: Sequence[int]
    counts: Sequence[int]
    bucket_edges: Sequence[int]

    def to_bar_chart(self) -> BarChart:
        """Return a chart with one row per bin, which also lists the bucket edges in that bin."""
        rows = []
        for (start, stop), count in zip(pairwise(self.edges), self.counts, strict=True):
            edges = [f"{edge:,}" for edge in self.bucket_edges if start <= edge < stop]
            if len(edges) > _MAX_LISTED_EDGES:
                edges = [edges[0], "…", edges[-1], f"({len(edges)})"]
            rows.append((_format_range(start, stop), count, [f"{count:,}", " ".join(edges)]))
        return BarChart(rows, ("tokens", "", "examples", "bucket edges"))


class StackedChart(NamedTuple):
    """Each corpus's fraction of the tokens in each interval of steps between two ``edges``."""

    names: Sequence[str]
    edges: Sequence[int]
    fractions: Sequence[Sequence[float]]
    tokens_per_step: Sequence[float]
    phase_starts: Sequence[int]

    def to_table(self) -> Table:
        """Return a table with one row per interval."""
        intervals = zip(pairwise(self.edges), self.tokens_per_step, self.fractions, strict=True)
        rows = [
            (_format_range(start, stop), f"{token_count:,.0f}", *map(format_percent, fractions))
            for (start, stop), token_count, fractions in intervals
        ]
        return Table(("steps", "tokens/step", *self.names), rows)


class Excerpt(NamedTuple):
    """Named entries of corpus text, under a caption with their source location."""

    caption: str
    entries: Sequence[tuple[str, Sequence[Span]]]


type Element = Heading | Paragraph | KeyValueList | Table | BarChart | Histogram | StackedChart | Excerpt


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return ``count`` followed by ``noun``, or by its ``plural``, which by default adds an "s".

    >>> format_count(1, "batch", "batches"), format_count(1200, "row")
    ('1 batch', '1,200 rows')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_percent(fraction: float) -> str:
    """Return ``fraction`` as a percentage, which is never rounded to 0% or 100%.

    >>> [format_percent(fraction) for fraction in (0, 0.0001, 0.256, 0.9999)]
    ['0%', '<0.1%', '25.6%', '>99.9%']
    """
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def format_parallelism(world_size: int, accumulate_grad_batches: int) -> str:
    """Describe the batches of an optimizer step, as in "8 ranks × 2 batches per step"."""
    batches = format_count(accumulate_grad_batches, "batch", "batches")
    return f"{format_count(world_size, 'rank')} × {batches} per step"


def format_batching(batching: Batching) -> str:
    """Return the constructor call of ``batching``, with its limits and its non-default settings."""
    arguments = (
        f"{field.name}={value!r}"
        for field in fields(batching)
        if (value := getattr(batching, field.name)) != field.default or not (field.kw_only or value is None)
    )
    return f"{type(batching).__name__}({', '.join(arguments)})"


def _format_range(start: int, stop: int) -> str:
    return f"{start:,}" if stop == start + 1 else f"{start:,}–{stop - 1:,}"
