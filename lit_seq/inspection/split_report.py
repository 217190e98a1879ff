"""The statistics of one split, and their report elements."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lit_seq.inspection import elements
from lit_seq.inspection.corpus_statistics import CorpusStats, FieldStats, LengthStats
from lit_seq.inspection.decoded_rows import DecodedSegment
from lit_seq.inspection.duplicates import DuplicateStats
from lit_seq.inspection.elements import Element, Heading, Paragraph, Span, Table, format_count, format_percent
from lit_seq.inspection.epoch_statistics import EpochStats
from lit_seq.inspection.row_rendering import build_excerpt, build_legend

_MOST_FREQUENT_CLASSES, _LEAST_FREQUENT_CLASSES = 15, 5
_MAX_LISTED_UNKNOWN_TOKENS = 12


@dataclass(frozen=True)
class SplitReport:
    """The statistics of a split, or of one of its evaluation sets.

    Attributes:
        corpora: One entry, unless the split is a mixture.
        lengths: The length distribution of each field with a length, over all corpora.
        epoch: The batch shapes of the first epoch.
        labels: The count of each class in each categorical field, most frequent first.
        duplicates: The overlap of a validation or test set with the training split, if there is one.
        examples: A few segments of the first epoch.
    """

    corpora: list[CorpusStats]
    lengths: dict[str, LengthStats]
    epoch: EpochStats
    labels: dict[str, dict[str, float]]
    duplicates: DuplicateStats | None
    examples: list[DecodedSegment]

    @property
    def example_count(self) -> int:
        """The number of examples in all corpora."""
        return sum(corpus.examples for corpus in self.corpora)

    @property
    def token_count(self) -> int:
        """The number of tokens in all corpora."""
        return sum(corpus.tokens for corpus in self.corpora)

    def build_elements(self) -> Iterator[Element]:
        """Yield the human-readable form of the statistics."""
        epoch, is_mixture = self.epoch, len(self.corpora) > 1
        yield elements.KeyValueList([*self._describe_size(), *_describe_epoch(epoch), *self._describe_cuts()])
        if epoch.measured < epoch.batches:
            sample = f"a random {epoch.measured:,} of the epoch's {epoch.batches:,} batches"
            yield _build_note(f"The values marked ≈ are from {sample}.")
        if is_mixture:
            yield Heading("Mixture")
            yield self._build_mixture_table()
        for name, lengths in self.lengths.items():
            yield Heading(f"Lengths of {name}")
            yield _build_note(
                f"shortest {lengths.shortest:,}, median {lengths.median:,}, mean {lengths.mean:,.1f}, "
                f"99% up to {lengths.percentile_99:,}, longest {lengths.longest:,}"
            )
            yield elements.Histogram(lengths.edges, lengths.counts, epoch.bucket_edges)
        for corpus in self.corpora:
            for name, field in corpus.fields.items():
                if field.unknown:
                    yield from _build_unknown_tokens(name + f" of {corpus.name}" * is_mixture, field)
        for name, class_counts in self.labels.items():
            yield from _build_class_balance(name, class_counts)
        if self.duplicates is not None:
            yield from _build_duplicates(self.duplicates, self.example_count)
        if self.examples:
            yield Heading("Examples")
            yield from build_legend(self.examples)
            yield from (build_excerpt(segment, show_corpus=is_mixture) for segment in self.examples)

    def _describe_size(self) -> Iterator[tuple[str, str]]:
        files = [file for corpus in self.corpora for file in corpus.files]
        yield "files", files[0] + f" and {len(files) - 1:,} more" * (len(files) > 1)
        examples = format_count(self.example_count, "example")
        yield "size", f"{examples}, {format_count(self.token_count, 'token')}"

    def _describe_cuts(self) -> Iterator[tuple[str, str]]:
        """Yield a line for each corpus in which something was skipped, split or truncated."""
        lines = []
        for corpus in self.corpora:
            phrases = [f"{format_count(corpus.blanks, 'empty record')} skipped"] * (corpus.blanks > 0)
            phrases += [str(corpus.overflows)] * bool(corpus.overflows)
            for name, field in corpus.fields.items():
                phrases += [
                    f"{name}: {count:,} {key.replace('_', ' ')}" for key, count in field.notes.items()
                ]
            if phrases:
                lines.append(f"{corpus.name}: " * (len(self.corpora) > 1) + "; ".join(phrases))
        for index, line in enumerate(lines or ["nothing"]):
            yield "" if index else "skipped or cut", line

    def _build_mixture_table(self) -> Table:
        sample_count, rows = sum(corpus.draws for corpus in self.corpora), []
        for corpus, token_fraction in zip(self.corpora, self.epoch.token_shares, strict=True):
            sizes = f"{corpus.examples:,}", f"{corpus.tokens:,}", format_percent(corpus.draws / sample_count)
            tokens = _get_estimate_prefix(self.epoch) + format_percent(token_fraction)
            rows.append((corpus.name, *sizes, tokens, f"{corpus.passes:,.2f}"))
        return Table(("corpus", "examples", "tokens", "of samples", "of tokens", "passes"), rows)


def build_overview(splits: Mapping[str, SplitReport]) -> Table:
    """Return a table with a row for each of ``splits``. Its rates are the maximum over the fields."""
    rows = []
    for name, split in splits.items():
        counts = (f"{count:,}" for count in (split.example_count, split.token_count, split.epoch.steps))
        padding = _get_estimate_prefix(split.epoch) + format_percent(max(split.epoch.padding.values()))
        unknown = format_percent(max(_compute_unknown_rate(split, field) for field in split.lengths))
        duplicates = f"{split.duplicates.examples:,}" if split.duplicates else ""
        rows.append((name, *counts, padding, unknown, duplicates))
    return Table(("split", "examples", "tokens", "steps", "padding", "unknown", "duplicates"), rows)


def _compute_unknown_rate(split: SplitReport, name: str) -> float:
    fields = [corpus.fields[name] for corpus in split.corpora if name in corpus.fields]
    return sum(field.unknown for field in fields) / max(sum(field.tokens for field in fields), 1)


def _get_estimate_prefix(epoch: EpochStats) -> str:
    return "≈" * (epoch.measured < epoch.batches)


def _build_note(text: str) -> Paragraph:
    return Paragraph([(text, "secondary")])


def _describe_epoch(epoch: EpochStats) -> Iterator[tuple[str, str]]:
    prefix, steps = _get_estimate_prefix(epoch), format_count(epoch.steps, "step")
    yield "epoch", f"{steps} of {prefix}{epoch.tokens_per_step:,.0f} tokens on average"
    min_rows = f"{epoch.fewest_rows:,} to " * (epoch.fewest_rows < epoch.most_rows)
    rows, shapes = min_rows + format_count(epoch.most_rows, "row"), format_count(epoch.shapes, "shape")
    padding_rows = f", with {format_count(epoch.fillers, 'padding row')}" * (epoch.fillers > 0 and not prefix)
    yield "batches", f"{epoch.batches:,}, each of {prefix}{rows}, in {prefix}{shapes}{padding_rows}"
    if len(edges := epoch.bucket_edges) > 1:
        yield "buckets", f"{len(edges):,}, with edges from {edges[0]:,} to {edges[-1]:,} tokens"
    else:
        yield "rows", f"up to {format_count(edges[0], 'token')}"
    for name, fraction in epoch.padding.items():
        padding, fill = (prefix + format_percent(value) for value in (fraction, 1 - fraction))
        yield "padding" + f" in {name}" * (len(epoch.padding) > 1), f"{padding}, so batches are {fill} full"


def _build_unknown_tokens(name: str, field: FieldStats) -> Iterator[Element]:
    yield Heading(f"Unknown in {name}: {field.unknown:,}, {format_percent(field.unknown_rate)}")
    spans: list[Span] = []
    for token, count in field.commonest_unknown[:_MAX_LISTED_UNKNOWN_TOKENS]:
        spans += [(token, "unknown"), (f"×{count:,}  ", "secondary")]
    yield Paragraph(spans) if spans else _build_note("The tokenizer does not report which tokens they are.")


def _build_class_balance(name: str, class_counts: Mapping[str, float]) -> Iterator[Element]:
    total, absent_count = sum(class_counts.values()) or 1, sum(not count for count in class_counts.values())
    absent = f", {absent_count:,} absent" * (absent_count > 0)
    yield Heading(f"Balance of {name}: {format_count(len(class_counts), 'class', 'classes')}{absent}")
    rows = [
        (label, count, [f"{count:,.{0 if count % 1 == 0 else 2}f} {format_percent(count / total):>6}"])
        for label, count in class_counts.items()
    ]
    if (hidden_count := len(rows) - _MOST_FREQUENT_CLASSES - _LEAST_FREQUENT_CLASSES) > 1:
        rows[_MOST_FREQUENT_CLASSES:-_LEAST_FREQUENT_CLASSES] = [(f"… {hidden_count:,} more", 0, [""])]
    if rows:
        yield elements.BarChart(rows)


def _build_duplicates(stats: DuplicateStats, example_count: int) -> Iterator[Element]:
    yield Heading("Duplicates of training examples")
    if stats.examples:
        percent, tokens = format_percent(stats.examples / example_count), format_count(stats.tokens, "token")
        summary = f"{stats.examples:,} of {example_count:,} ({percent}), with {tokens}. The longest:"
        yield Paragraph([(summary, "warning")])
    else:
        yield Paragraph([(f"None of {example_count:,}.", "plain")])
    for each in stats.longest:
        train: list[Span] = [(str(each.train), "secondary")]
        yield elements.Excerpt(str(each.origin), [("train", train), ("text", [(each.text, "plain")])])
    if same_id_count := stats.same_ids - stats.examples:
        yield _build_note(f"Not duplicates, but with the ids of a training example: {same_id_count:,}.")
