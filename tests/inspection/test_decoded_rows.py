import random

import pytest
from support import create_datamodule, create_tagged_lines, decode_segments, write_corpus

from lit_seq import Buckets, Chars, Label, Mixture, Numbers, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import (
    CausalLM,
    CorruptSpans,
    DeleteTokens,
    MaskTokens,
    SeqToSeq,
    ShuffleTokens,
    SwapField,
)
from lit_seq.inspection import inspect, replay
from lit_seq.inspection.decoded_rows import SourceLocation

LENGTHS = random.Random(1).choices(range(20), k=60)


def replay_first_batch(data):
    return replay(data, 0).batches[0]


@pytest.mark.parametrize("pad_left", [False, True])
@pytest.mark.parametrize(
    "batching",
    [Buckets(12), Buckets(None, 30, by_length=False), Packing(24, 96), Windows(8, 64, 5)],
    ids=repr,
)
def test_segment_has_source_location_and_marks(batching, pad_left):
    data = create_datamodule(
        LENGTHS, batching, fields={"text": Text(pad_left=pad_left)}, augment=[MaskTokens(ratio=0.5)]
    )
    marks = set()
    for batch in replay(data, 1, ranks=3).batches:
        tensors = batch.tensors()
        text = tensors["text"]
        assert batch.shapes == {"text": text["input_ids"].shape}
        decoded_fields = [row.texts["text"] for row in batch.rows]
        targets = []
        for row, decoded in zip(batch.rows, decoded_fields, strict=True):
            assert row.origin.file == data.pipeline.sources["train"]["train"].names[0]
            line = create_tagged_lines(LENGTHS)[row.origin.line - 1].split()
            assert decoded.stored == line[row.start :][: len(decoded.ids)]
            assert str(decoded.ids)[1:-1] in str(text["input_ids"][row.row].tolist())
            for token, stored, mark in zip(decoded.tokens, decoded.stored, decoded.marks, strict=True):
                assert (token == "<mask>", token != stored) == (
                    mark == "masked",
                    mark in ("masked", "replaced"),
                )
                targets += [stored] * (mark != "plain")
                marks.add(mark)
        assert targets == data.vocab().decode(text["labels"][text["labels"] >= 0])
        assert len(targets) == batch.targets
    assert {"masked", "plain"} <= marks


def test_shuffled_tokens_stay_plain_and_keep_tags():
    records = [{"text": "a b c d e f g h", "tags": "A B C D E F G H"}] * 4
    data = SequenceDataModule(records, fields={"text": Text(), "tags": Tags()}, augment=[ShuffleTokens()])
    decoded_fields = [row.texts["text"] for row in replay_first_batch(data).rows]
    for decoded in decoded_fields:
        assert decoded.marks == ["plain"] * 8
        assert decoded.tags["tags"] == [token.upper() for token in decoded.tokens]
    assert any(decoded.tokens != sorted(decoded.tokens) for decoded in decoded_fields)


@pytest.mark.parametrize("batching", [Buckets(), Packing(16)], ids=repr)
def test_text_with_deleted_tokens_includes_stored_text(batching):
    for row in replay_first_batch(
        create_datamodule([8] * 4, batching, augment=[DeleteTokens(ratio=0.25)])
    ).rows:
        decoded = row.texts["text"]
        assert (decoded.marks, decoded.text) == (["plain"] * 6, create_tagged_lines([8] * 4)[row.example])
        assert set(decoded.tokens) < set(decoded.text.split())


def test_span_corruption_shows_sentinels_and_labels():
    data = create_datamodule([12] * 3, fields={"text": Text(sentinels=9)}, augment=[CorruptSpans(ratio=0.4)])
    batch = replay_first_batch(data)
    tensors = batch.tensors()
    assert [tuple(row.texts["text"].tokens) for row in batch.rows] == decode_segments(data, tensors)
    for row, labels in zip(batch.rows, tensors["text"]["labels"], strict=True):
        assert row.texts["text"].answer == list(map(str, data.vocab().decode(labels[labels >= 0])))
        assert "masked" in row.texts["text"].marks


def test_seq_to_seq_labels_use_target_vocabulary():
    fields = {"de": Text(), "en": Text()}
    data = SequenceDataModule([{"de": "ein Haus", "en": "a house"}], fields=fields, augment=[SeqToSeq()])
    assert replay_first_batch(data).rows[0].texts["de"].answer == ["a", "house"]


def test_only_answer_tokens_are_marked_as_targets():
    fields = {"text": Text(column="q", answer="a")}
    data = SequenceDataModule([{"q": "why so", "a": "just because"}], fields=fields, augment=[CausalLM()])
    assert replay_first_batch(data).rows[0].texts["text"].marks == ["plain", "plain", "target", "target"]


def test_swapped_text_has_location_of_its_source():
    train = {
        "a": write_corpus(create_tagged_lines([2, 3, 4], "a")),
        "b": write_corpus(create_tagged_lines([4, 2, 3], "b")),
    }
    data = SequenceDataModule(train, fields={"a": Text(), "b": Text()}, augment=[SwapField(field="b")])
    for row in replay_first_batch(data).rows:
        assert row.texts["a"].swapped_from is None
        assert row.texts["b"].tokens[0] == f"b{row.texts['b'].swapped_from.line - 1}.0"


def test_concatenated_window_has_first_and_last_line():
    rows = replay_first_batch(create_datamodule([3, 0, 2, 3, 4], Windows(4, 64, concatenate=True))).rows
    assert sorted((row.origin.line, row.end and row.end.line) for row in rows) == [(1, 3), (3, 4), (5, None)]


def test_mixture_segments_have_corpus_and_file():
    corpora = {"x": [write_corpus(["a"]), write_corpus(["", "b"])], "y": write_corpus(["c"])}
    rows = replay_first_batch(SequenceDataModule(Mixture(corpora))).rows
    assert {row.texts["text"].tokens[0]: (row.corpus, row.origin) for row in rows} == {
        "a": ("x", SourceLocation(str(corpora["x"][0]), 1)),
        "b": ("x", SourceLocation(str(corpora["x"][1]), 2)),
        "c": ("y", SourceLocation(str(corpora["y"]), 1)),
    }


def test_non_text_fields_are_decoded():
    record = {"text": "ab c", "label": "yes", "topics": "x,y", "stars": 2.5, "heads": "2 0"}
    fields = {
        "text": Text(eos=True),
        "label": Label(),
        "topics": Label(multiple=True),
        "stars": Numbers(per_token=False),
        "heads": Numbers(),
        "chars": Chars(),
    }
    (row,) = inspect(SequenceDataModule([record], fields=fields)).splits["train"].examples
    assert row.values == {"label": "yes", "topics": "x, y", "stars": "2.5"}
    assert row.texts["text"].tags == {"heads": ["2", "0", None]}


def test_subword_field_includes_decoded_text():
    pytest.importorskip("tokenizers")
    data = SequenceDataModule(
        write_corpus(["naïve café"]), fields={"text": Text(tokenizer="bpe", max_size=260)}
    )
    assert replay_first_batch(data).rows[0].texts["text"].text.strip() == "naïve café"


def test_examples_have_requested_count_and_omitted_token_count():
    rows = inspect(create_datamodule([130] * 9), examples=5).splits["val"].examples
    assert len({row.example for row in rows}) == 5
    assert (len(rows[0].texts["text"].tokens), rows[0].texts["text"].omitted) == (100, 30)
