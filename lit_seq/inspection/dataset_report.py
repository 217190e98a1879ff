"""`inspect`: report on every split of a DataModule before a run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from lit_seq.core.types import Split
from lit_seq.core.validation import check_integer
from lit_seq.datamodule import SequenceDataModule
from lit_seq.inspection.corpus_statistics import compute_corpus_stats, compute_length_stats, count_classes
from lit_seq.inspection.decoded_rows import BatchDecoder, DecodedSegment
from lit_seq.inspection.duplicates import find_duplicates
from lit_seq.inspection.elements import (
    Element,
    Heading,
    KeyValueList,
    format_batching,
    format_count,
    format_parallelism,
)
from lit_seq.inspection.epoch_statistics import compute_epoch_stats
from lit_seq.inspection.mixture_timeline import MixtureTimeline, compute_timeline
from lit_seq.inspection.report import Report
from lit_seq.inspection.split_report import SplitReport, build_overview

_MAX_EXAMPLE_TOKENS = 100


@dataclass(frozen=True)
class Inspection(Report):
    """The result of `inspect`.

    Attributes:
        seed: The DataModule's seed.
        batching: The batching mode with its settings.
        ranks: The world size for which the epochs are computed.
        accumulation: The ``accumulate_grad_batches`` for which the training epoch is computed.
        vocabularies: The vocabulary size of each field that has one.
        splits: The report of each split by name, or as ``val/NAME`` for one of several evaluation sets.
        timeline: The training data by step. None unless there is a mixture, or several phases in the run.
    """

    seed: int
    batching: str
    ranks: int
    accumulation: int
    vocabularies: dict[str, int]
    splits: dict[str, SplitReport]
    timeline: MixtureTimeline | None

    def build_elements(self) -> Iterator[Element]:
        yield Heading("Dataset report", 1)
        sizes = ", ".join(f"{name} {format_count(size, 'id')}" for name, size in self.vocabularies.items())
        keys = "batching", "parallelism", "vocabularies", "seed"
        values = self.batching, format_parallelism(self.ranks, self.accumulation), sizes, str(self.seed)
        yield KeyValueList(list(zip(keys, values, strict=True)))
        yield build_overview(self.splits)
        if self.timeline:
            yield from self.timeline.build_elements()
        for name, split in self.splits.items():
            yield Heading(name, 2)
            yield from split.build_elements()


def inspect(
    data: SequenceDataModule,
    *,
    ranks: int = 1,
    accumulation: int = 1,
    examples: int = 3,
    max_steps: int | None = None,
    max_epochs: int | None = None,
    max_tokens: int | None = None,
) -> Inspection:
    """Build every split of a DataModule, and report what a run would get from it.

    Args:
        data: The DataModule.
        ranks: The number of data-parallel ranks across which the batches are sharded.
        accumulation: The Trainer's ``accumulate_grad_batches``.
        examples: The number of segments to decode in each split, with their masks in the first epoch.
        max_steps: The step at which the timeline ends. Without any limit, it shows the first epoch, or more
            if a phase starts later.
        max_epochs: The epoch at which it ends, if that is earlier.
        max_tokens: The `TokenBudget` at which it ends, if that is earlier.

    Returns:
        A report that can be printed or saved.

    Raises:
        ValueError: An argument is out of range, or ``data`` has no split.
    """
    check_integer("ranks", ranks, 1)
    check_integer("accumulation", accumulation, 1)
    check_integer("examples", examples, 0)
    limits = {"max_tokens": max_tokens, "max_epochs": max_epochs, "max_steps": max_steps}
    for key, limit in limits.items():
        check_integer(key, limit, 1, optional=True)
    if not data.pipeline.sources:
        raise ValueError("`data` must have a split, got none. Pass `train`, `val`, `test` or `predict`.")
    splits = {}
    name: str | None
    for split, corpora in data.pipeline.sources.items():
        split_accumulation = accumulation if split == "train" else 1
        for name in [None] if split == "train" else corpora:
            title = split if name in (None, split) else f"{split}/{name}"
            splits[title] = _inspect_split(data, split, name, ranks, split_accumulation, examples)
    sizes = {name: len(each.vocab) for name, each in data.pipeline.encoders.items() if each.vocab is not None}
    timeline = None
    if "train" in data.pipeline.sources:
        loader = data.loader("train", rank=0, ranks=ranks, accumulation=accumulation)
        timeline = compute_timeline(data.pipeline, loader, *limits.values())
    return Inspection(data.seed, format_batching(data.batching), ranks, accumulation, sizes, splits, timeline)


def _inspect_split(
    data: SequenceDataModule, split: Split, name: str | None, ranks: int, accumulation: int, examples: int
) -> SplitReport:
    loader = data.loader(split, name, rank=0, ranks=ranks, accumulation=accumulation)
    sources, lengths, labels, duplicates = data.pipeline.sources, {}, {}, None
    for field, columns in loader.dataset.columns.items():
        encoder = data.pipeline.encoders[field]
        if encoder.has_length:
            lengths[field] = compute_length_stats(columns)
        if encoder.is_categorical and encoder.vocab is not None:
            labels[field] = count_classes(encoder.vocab, columns)
    if name is not None and split != "predict" and "train" in sources:
        duplicates = find_duplicates(data, split, name)
    corpus_names = list(sources[split]) if name is None else [name]
    corpora, epoch = compute_corpus_stats(loader, corpus_names), compute_epoch_stats(loader)
    segments = _decode_examples(data, split, name, corpus_names, examples)
    return SplitReport(corpora, lengths, epoch, labels, duplicates, segments)


def _decode_examples(
    data: SequenceDataModule, split: Split, name: str | None, corpus_names: list[str], count: int
) -> list[DecodedSegment]:
    """Return ``count`` segments, round-robin from the first batches: those of one batch are similar."""
    loader = data.loader(split, name, rank=0, ranks=1, accumulation=1)
    batches = islice(loader.batches(0), count)
    decoders = [BatchDecoder(data.pipeline, loader.dataset, corpus_names, batch) for batch in batches]
    selected = sorted(
        (position, index, segment)
        for index, decoder in enumerate(decoders)
        for position, segment in enumerate(decoder.real_segments[:count])
    )[:count]
    return [decoders[index].decode_segment(segment, _MAX_EXAMPLE_TOKENS) for _, index, segment in selected]
