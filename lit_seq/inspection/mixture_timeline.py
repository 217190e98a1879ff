"""The mixture and the step size over the course of a run, computed without reading any token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import numpy as np

from lit_seq.batching.distributed_sampler import create_start_state
from lit_seq.batching.phases import PhasedBatchSampler
from lit_seq.data_pipeline import DataPipeline
from lit_seq.inspection.elements import (
    Element,
    Heading,
    KeyValueList,
    Paragraph,
    StackedChart,
    format_batching,
)
from lit_seq.loading import SequenceDataLoader
from lit_seq.loading.step_totals import count_by_corpus

_INTERVAL_COUNT = 20
# An interval is measured on its first steps, until they reach either limit.
_MAX_MEASURED_SEGMENTS, _MAX_MEASURED_EPOCHS = 2**17, 8


@dataclass(frozen=True)
class StepInterval:
    """Consecutive optimizer steps of one phase.

    Attributes:
        start_step: The first step.
        stop_step: The step after the last.
        measured_steps: The number of steps from which the attributes below are computed: all, or the first.
        tokens_per_step: The mean number of real tokens in a step, over all ranks and fields.
        token_fractions: Each corpus's fraction of the tokens.
    """

    start_step: int
    stop_step: int
    measured_steps: int
    tokens_per_step: float
    token_fractions: list[float]


@dataclass(frozen=True)
class MixtureTimeline:
    """The training data of a run by optimizer step.

    Attributes:
        corpora: The names of the corpora.
        phases: The first step and the batching mode of each phase.
        intervals: Consecutive intervals that cover the run.
    """

    corpora: list[str]
    phases: list[tuple[int, str]]
    intervals: list[StepInterval]

    def build_elements(self) -> Iterator[Element]:
        """Yield the human-readable form of the timeline."""
        intervals = self.intervals
        yield Heading("Tokens by corpus over the run", 2)
        if len(self.phases) > 1:
            yield KeyValueList([(f"from step {step:,}", batching) for step, batching in self.phases])
        yield StackedChart(
            self.corpora,
            [0, *(each.stop_step for each in intervals)],
            [each.token_fractions for each in intervals],
            [each.tokens_per_step for each in intervals],
            [step for step, _ in self.phases[1:]],
        )
        if any(each.measured_steps < each.stop_step - each.start_step for each in intervals):
            yield Paragraph([("Long intervals are measured on their first steps.", "secondary")])


def compute_timeline(
    pipeline: DataPipeline,
    loader: SequenceDataLoader,
    max_tokens: int | None,
    max_epochs: int | None,
    max_steps: int | None,
) -> MixtureTimeline | None:
    """Return the timeline of the training ``loader`` up to its first limit, or None if nothing varies."""
    sampler, corpora = cast(PhasedBatchSampler, loader.rank_sampler), list(pipeline.sources["train"])
    if len(corpora) == 1 and not sampler.has_schedule:
        return None

    def find_end(*limits: float | None) -> int:
        return sampler.find_token_step(create_start_state(0), *(limit or math.inf for limit in limits))

    if max_tokens or max_epochs or max_steps:
        step_count = find_end(max_tokens, max_epochs, max_steps)
    else:
        starts = (
            phase.start_step or find_end(phase.start_tokens or 1, None, None)
            for phase in pipeline.schedule.phases
        )
        step_count = max([find_end(None, 1, None), *(start + start // 4 + 1 for start in starts)])
    if step_count == 0:  # the run skips all of its steps
        return None
    phases = sampler.get_phases(step_count)
    edges = {index * step_count // _INTERVAL_COUNT for index in range(_INTERVAL_COUNT + 1)}
    edges.update(phase.start_step for phase in phases)
    intervals = [_measure_interval(sampler, len(corpora), *each) for each in pairwise(sorted(edges))]
    return MixtureTimeline(
        corpora, [(each.start_step, format_batching(each.batching)) for each in phases], intervals
    )


def _measure_interval(sampler: PhasedBatchSampler, corpus_count: int, start: int, stop: int) -> StepInterval:
    token_counts, step, segment_count = np.zeros(corpus_count, np.int64), start, 0
    for _ in range(_MAX_MEASURED_EPOCHS):
        epoch, first = sampler.locate_step(step)
        accumulation = sampler.config.for_epoch(epoch).accumulate_grad_batches
        last = min(first + (stop - step) * accumulation, sampler.get_batch_count(epoch))
        for steps in sampler.iterate_steps(epoch, first, last, all_ranks=True):
            table = steps.all_segments or steps.segments
            token_counts += count_by_corpus(table, np.zeros_like(table.batch_offsets[1:]), corpus_count)[0, 0]
            step, segment_count = (
                step - (-len(steps.positions) // accumulation),
                segment_count + len(table.source),
            )
            if segment_count >= _MAX_MEASURED_SEGMENTS:
                break
        if step >= stop or segment_count >= _MAX_MEASURED_SEGMENTS:
            break
    total = int(token_counts.sum())
    return StepInterval(
        start, stop, step - start, total / (step - start), (token_counts / max(total, 1)).tolist()
    )
