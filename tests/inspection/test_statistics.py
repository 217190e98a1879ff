import io
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
from support import create_datamodule, create_tagged_lines, load_steps, write_corpus

from lit_seq import Buckets, Label, Mixture, Packing, Phase, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import CausalLM
from lit_seq.inspection import inspect

LENGTHS = [1] * 30 + random.Random(0).choices(range(1, 50), k=150)


def render_text(report):
    report.print(file := io.StringIO(), width=200)
    return " ".join(file.getvalue().split())


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (3, 2), (2, 100)])
@pytest.mark.parametrize(
    "batching",
    [
        Buckets(40),
        Buckets(64, num_buckets=3, static_shapes=True, pad_to_multiple_of=4),
        Buckets(None, 7, by_length=False),
        Packing(32, 96),
        Windows(16, 48, stride=10, static_shapes=True),
    ],
    ids=repr,
)
def test_epoch_stats_match_loaded_batches(batching, ranks, accumulation):
    data = create_datamodule(LENGTHS, batching, augment=[CausalLM()])
    report = inspect(data, ranks=ranks, accumulation=accumulation, examples=0)
    for split, split_accumulation in (("train", accumulation), ("val", 1)):
        step_batches = load_steps(data, split, ranks=ranks, accumulation=split_accumulation)
        batches = [batch for step in step_batches for batch in step]
        shapes = [batch["text"]["input_ids"].shape for batch in batches]
        tokens = sum(batch["meta"]["tokens"] for batch in batches)
        epoch = report.splits[split].epoch
        assert (epoch.steps, epoch.batches, epoch.measured) == (len(step_batches), len(batches), len(batches))
        assert epoch.padding["text"] == pytest.approx(1 - tokens / sum(shape.numel() for shape in shapes))
        assert epoch.tokens_per_step == pytest.approx(tokens / len(step_batches))
        assert (epoch.fewest_rows, epoch.most_rows) == (min(shapes)[0], max(shapes)[0])
        assert epoch.shapes == len(set(shapes))
        padding_rows = (
            min(int((batch["index"] < 0).sum()), len(batch["text"]["input_ids"])) for batch in batches
        )
        assert epoch.fillers == sum(padding_rows)


@pytest.mark.parametrize("lengths", [LENGTHS, [5], [*LENGTHS, 3000], [1, 1, 1, 17]])
def test_histogram_counts_each_example_in_its_bin(lengths, monkeypatch):
    monkeypatch.setattr("lit_seq.inspection.corpus_statistics._CHUNK_SIZE", 7)
    stats = inspect(create_datamodule(lengths)).splits["train"].lengths["text"]
    bins = zip(stats.edges, stats.edges[1:], strict=False)
    assert stats.counts == [sum(low <= length < high for length in lengths) for low, high in bins]
    assert sum(stats.counts) == len(lengths)
    sorted_lengths = sorted(lengths)
    assert (stats.shortest, stats.median, stats.longest) == (
        sorted_lengths[0],
        sorted_lengths[(len(lengths) - 1) // 2],
        sorted_lengths[-1],
    )
    assert stats.mean == pytest.approx(sum(lengths) / len(lengths))


def test_bucket_edges_equal_batch_widths():
    data = create_datamodule(LENGTHS, Buckets(100, num_buckets=4))
    widths = {batch["text"]["input_ids"].shape[1] for batch in data.loader("train")}
    assert inspect(data).splits["train"].epoch.bucket_edges == sorted(widths)


def test_unknown_tokens_are_counted_and_listed():
    report = inspect(SequenceDataModule(write_corpus(["a b c"]), write_corpus(["a x y", "x b x", "c c"])))
    field = report.splits["val"].corpora[0].fields["text"]
    assert (field.unknown, field.unknown_rate, field.commonest_unknown) == (4, 0.5, [("x", 3), ("y", 1)])
    assert "Unknown in text: 4, 50.0% x×3 y×1" in render_text(report)


def test_class_counts_cover_labels_multi_labels_and_tags():
    train = [
        {"text": "a b", "label": "no", "topics": "x,y", "tags": "N V"},
        {"text": "c", "label": "yes", "topics": "y", "tags": "N"},
        {"text": "d", "label": "yes", "topics": "y", "tags": "N"},
    ]
    fields = {"text": Text(eos=True), "label": Label(), "topics": Label(multiple=True), "tags": Tags()}
    report = inspect(SequenceDataModule(train, train[1:], fields=fields))
    assert report.splits["train"].labels == {
        "label": {"yes": 2, "no": 1},
        "topics": {"y": 3, "x": 1},
        "tags": {"N": 3, "V": 1},
    }
    assert report.splits["val"].labels["label"] == {"yes": 2, "no": 0}
    assert "Balance of label: 2 classes, 1 absent" in render_text(report)


def test_long_class_list_is_truncated_in_text_but_not_in_json():
    train = [{"text": "a", "label": f"c{index}"} for index in range(40) for _ in range(index + 1)]
    report = inspect(SequenceDataModule(train, fields={"text": Text(), "label": Label()}), examples=0)
    assert all(phrase in render_text(report) for phrase in ("c39", "… 20 more", "c0 "))
    assert len(json.loads(report.to_json())["splits"]["train"]["labels"]["label"]) == 40


@pytest.mark.parametrize(
    ("overflow", "phrase"),
    [
        ("split", "2 too long and split"),
        ("truncate", "2 too long and truncated, 6 tokens omitted"),
        ("drop", "2 too long and dropped, 14 tokens omitted"),
    ],
)
def test_empty_records_and_overflows_are_reported(overflow, phrase):
    data = create_datamodule([3, 0, 9, 0, 0, 5], fields={"text": Text(max_length=4, overflow=overflow)})
    assert f"3 empty records skipped; {phrase}" in render_text(inspect(data))


def test_pairs_truncated_by_build_are_reported():
    fields = {"text": Text(column=["a", "b"], max_length=4, overflow="truncate")}
    report = inspect(SequenceDataModule([{"a": "a b c d", "b": "e"}, {"a": "a", "b": "b"}], fields=fields))
    assert "text: 1 truncated; text: 2 truncated tokens" in render_text(report)


def test_mixture_fractions_match_loaded_batches():
    corpora = {
        "long": write_corpus(create_tagged_lines([8] * 30, "l")),
        "short": write_corpus(create_tagged_lines([2] * 5, "s")),
    }
    data = SequenceDataModule(Mixture(corpora, [3, 1]), corpora, batching=Buckets(32))
    report = inspect(data)
    sample_counts = Counter(
        source for batch in data.loader("train") for source in batch["meta"]["source"].tolist()
    )
    train = report.splits["train"]
    assert [(corpus.draws, corpus.passes) for corpus in train.corpora] == [
        (sample_counts[0], 1),
        (sample_counts[1], 2),
    ]
    assert train.epoch.token_shares == pytest.approx([240 / 260, 20 / 260])
    assert "short 5 10 25.0% 7.7% 2.00" in render_text(report)
    assert list(report.splits) == ["train", "val/long", "val/short"]


@pytest.mark.slow
def test_large_epoch_is_sampled_and_marked_as_estimate(monkeypatch):
    monkeypatch.setattr("lit_seq.inspection.epoch_statistics._MAX_MEASURED_SEGMENTS", 20_000)
    corpora = {
        "rare": write_corpus(create_tagged_lines([4])),
        "common": write_corpus(create_tagged_lines([2, 4])),
    }
    report = inspect(SequenceDataModule(Mixture(corpora, [1, 10**9]), batching=Packing(4, 64)))
    epoch = report.splits["train"].epoch
    assert epoch.measured < 1000 < 10**7 < epoch.batches
    assert epoch.tokens_per_step == pytest.approx(64)
    assert f"≈ are from a random {epoch.measured} of the epoch's {epoch.batches:,} batches" in render_text(
        report
    )
    assert "≈" not in render_text(inspect(create_datamodule(LENGTHS)))


def test_predict_split_without_labels_has_no_class_counts():
    fields = {"text": Text(), "label": Label()}
    report = inspect(SequenceDataModule([{"text": "a", "label": 1}], predict=[{"text": "a"}], fields=fields))
    split_report = report.splits["predict"]
    assert (split_report.labels, split_report.duplicates, split_report.examples[0].values) == ({}, None, {})


def test_inspect_does_not_advance_train_epoch():
    data = create_datamodule(LENGTHS)
    inspect(data)
    assert next(iter(data.train_dataloader()))["meta"]["epoch"] == 0


@pytest.mark.parametrize("arguments", [{"ranks": 0}, {"accumulation": 1.5}, {"examples": -1}])
def test_invalid_argument_raises_with_its_name(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be an integer"):
        inspect(create_datamodule([3]), **arguments)


def test_unseen_predict_labels_are_shown_as_unknown():
    fields = {"text": Text(), "label": Label(), "tags": Tags()}
    train, predict = [{"text": "a", "label": "x", "tags": "N"}], [{"text": "a", "label": "?", "tags": "?"}]
    split_report = inspect(SequenceDataModule(train, predict=predict, fields=fields)).splits["predict"]
    assert split_report.labels == {"label": {"x": 0}, "tags": {"N": 0}}
    assert split_report.examples[0].values == {"label": "unknown"}


PHASES = [
    Phase(start_step=7, weights=[1, 0], batching=Packing(8, 16)),
    Phase(start_tokens=900, weights=[1, 3]),
]


def create_phased_data():
    corpora = {"<a>": {"text": ["a b"] * 30}, "[b]": {"text": [" ".join("c" * n) for n in range(1, 9)] * 5}}
    mixture = Mixture(corpora, [1, 1], unit="tokens")
    return SequenceDataModule(mixture, batching=Buckets(16), phases=PHASES, skip_steps=[range(3, 5)])


def test_timeline_matches_loaded_steps_of_every_phase():
    data = create_phased_data()
    report = inspect(data, ranks=2, accumulation=2, max_tokens=3000)
    token_counts, phase_starts = np.zeros((200, 2)), {}
    for rank, epoch in itertools.product(range(2), range(20)):
        for batch in data.loader("train", rank=rank, ranks=2, accumulation=2).batches(epoch):
            meta = batch["meta"]
            token_counts[meta["step"]] += np.bincount(
                meta["source"], meta["lengths"]["text"] * (batch["index"] >= 0), 2
            )
            phase_starts.setdefault(meta["phase"], meta["step"])
    timeline = report.timeline
    assert [step for step, _ in timeline.phases] == list(phase_starts.values())
    assert timeline.intervals[-1].stop_step == np.searchsorted(token_counts.sum(axis=1).cumsum(), 3000) + 1
    for interval in timeline.intervals:
        expected = token_counts[interval.start_step : interval.stop_step].mean(axis=0)
        assert np.multiply(interval.token_fractions, interval.tokens_per_step) == pytest.approx(expected)
    report.print(text := io.StringIO(), width=100)
    assert "██ <a>   ░░ [b]" in text.getvalue()
    assert "<bdi>&lt;a&gt;</bdi>" in (page := report.to_html())
    assert page.count("<svg") == 2


def test_timeline_without_limit_includes_last_phase():
    assert len(inspect(create_phased_data()).timeline.phases) == 3
    assert inspect(create_phased_data(), max_steps=6).timeline.intervals[-1].stop_step == 6
    assert inspect(SequenceDataModule({"text": ["a b"]})).timeline is None
