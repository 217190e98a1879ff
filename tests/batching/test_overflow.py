"""The policies for a text that is longer than a row."""

import pytest
from support import create_datamodule, create_tagged_lines, decode_segments, write_corpus

from lit_seq import Buckets, Label, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import CausalLM, InfillSpans


def load_rows(data, split="train"):
    return sorted(" ".join(row) for batch in data.loader(split) for row in decode_segments(data, batch))


def add_special_tokens(data, *texts):
    vocab = data.vocab()
    bos, eos = vocab.decode([vocab.bos_id, vocab.eos_id])
    return [f"{bos} {text} {eos}" for text in texts]


@pytest.mark.parametrize("batching", [Buckets(), Packing(10)])
@pytest.mark.parametrize("pad_left", [False, True])
def test_split_adds_special_tokens_to_each_segment(batching, pad_left):
    data = create_datamodule(
        [7, 2], batching, fields={"text": Text(max_length=5, bos=True, eos=True, pad_left=pad_left)}
    )
    assert load_rows(data) == add_special_tokens(
        data, "e0.0 e0.1 e0.2", "e0.3 e0.4 e0.5", "e0.6", "e1.0 e1.1"
    )
    starts = [zip(b["index"].tolist(), b["meta"]["start"].tolist(), strict=True) for b in data.loader("val")]
    assert sorted(pair for pairs in starts for pair in pairs) == [(0, 0), (0, 3), (0, 6), (1, 0)]


@pytest.mark.parametrize(
    ("overflow", "expected_rows", "message"),
    [
        ("truncate", ["e0.0 e0.1 e0.2", "e1.0 e1.1"], "train: 1 too long and truncated, 4 tokens omitted"),
        ("drop", ["e1.0 e1.1"], "train: 1 too long and dropped, 9 tokens omitted"),
    ],
)
def test_omitted_tokens_are_counted_and_logged(overflow, expected_rows, message, caplog):
    data = create_datamodule(
        [7, 2], fields={"text": Text(max_length=5, bos=True, eos=True, overflow=overflow)}
    )
    assert load_rows(data) == add_special_tokens(data, *expected_rows)
    assert message in caplog.messages


def test_crop_is_random_in_training_and_fixed_in_evaluation():
    data = create_datamodule([6], fields={"text": Text(max_length=5, bos=True, eos=True, overflow="crop")})
    all_crops = add_special_tokens(data, *(f"e0.{n} e0.{n + 1} e0.{n + 2}" for n in range(4)))
    assert sorted({row for _ in range(40) for row in load_rows(data)}) == all_crops
    assert len({row for _ in range(5) for row in load_rows(data, "val")}) == 1


@pytest.mark.parametrize(
    ("batching", "overflow"),
    [(Buckets(), "split"), (Buckets(), "crop"), (Packing(8), "split"), (Windows(5), None)],
)
def test_tags_stay_aligned_after_overflow(batching, overflow):
    words = [line.split() for line in create_tagged_lines([11, 2, 4])]
    fields = {"text": Text(max_length=5, bos=True, eos=True, overflow=overflow), "tags": Tags()}
    data = SequenceDataModule(
        [{"text": text, "tags": text} for text in words], fields=fields, batching=batching
    )
    for batch in data.train_dataloader():
        ids, tags = batch["text"]["input_ids"], batch["tags"]
        is_word = ids > max(data.vocab().special_ids)
        assert data.vocab("tags").decode(tags[is_word]) == data.vocab().decode(ids[is_word])
        assert (tags[~is_word] == -100).all()
        assert batch["meta"]["targets"] == is_word.sum()


@pytest.mark.parametrize(
    ("batching", "overflow", "eos_count"),
    [(Buckets(), "split", 3), (Packing(10), "split", 3), (Windows(5), None, 3), (Buckets(), "truncate", 2)],
)
def test_causal_loss_excludes_eos_at_split_points(batching, overflow, eos_count):
    fields = {"text": Text(max_length=5, bos=True, eos=True, overflow=overflow)}
    data = create_datamodule([11, 2, 3], batching, fields=fields, augment=[CausalLM()])
    for split in ("train", "val"):
        (batch,) = data.loader(split)
        labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
        assert (labels == data.vocab().eos_id).sum() == eos_count
        assert (labels != -100).sum() == batch["meta"]["targets"]


@pytest.mark.parametrize("batching", [Buckets(), Windows(5)])
def test_decoder_labels_include_special_tokens_of_each_segment(batching):
    fields = {"text": Text(max_length=5, bos=True, eos=True)}
    data = create_datamodule([9], batching, fields=fields, augment=[InfillSpans()])
    (batch,) = data.train_dataloader()
    labels = data.on_after_batch_transfer(batch, 0)["text"]["labels"]
    assert labels.tolist() == batch["text"]["input_ids"].tolist()


def test_long_labelled_text_raises_by_default(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("text,label\nfine,a\n" + "long " * 9 + ",b\n")
    data = SequenceDataModule(path, fields={"text": Text(), "label": Label()}, batching=Buckets(8))
    with pytest.raises(
        ValueError,
        match=r"reviews\.csv, line 3: the field 'text' must have at most 8 tokens, got 9.*overflow",
    ):
        data.setup("fit")


@pytest.mark.parametrize("other", [Label(), Text()])
def test_long_text_raises_in_prediction_without_target_column(other):
    fields = {"text": Text(max_length=3), "other": other}
    data = SequenceDataModule([{"text": "a", "other": "b"}], predict=[{"text": "a a a a"}], fields=fields)
    with pytest.raises(
        ValueError, match=r"line 1: the field 'text' must have at most 3 tokens, got 4.*overflow"
    ):
        data.predict_dataloader()


def test_split_and_packing_raise_with_two_texts():
    files = {"src": write_corpus(["a b c"]), "tgt": write_corpus(["d"])}
    with pytest.raises(ValueError, match="It would misalign"):
        SequenceDataModule(files, fields={"src": Text(overflow="split"), "tgt": Text()}).setup("fit")
    with pytest.raises(ValueError, match="exactly one field with a length under Packing"):
        SequenceDataModule(files, fields={"src": Text(), "tgt": Text()}, batching=Packing()).setup("fit")


def test_dropping_every_example_raises():
    with pytest.raises(ValueError, match="must keep at least one example, got 0 of 2"):
        create_datamodule([5, 6], Buckets(4), fields={"text": Text(overflow="drop")}).setup("fit")


def test_row_with_only_special_tokens_raises():
    with pytest.raises(ValueError, match="longer than its 2 special tokens"):
        create_datamodule([5], Buckets(2), fields={"text": Text(bos=True, eos=True)}).setup("fit")
