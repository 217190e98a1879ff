"""The transforms in a DataModule, from files to losses."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from lit_seq import Buckets, Chars, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import (
    CausalLM,
    CorruptSpans,
    DeleteTokens,
    DetectReplaced,
    InfillSpans,
    MaskSpans,
    MaskTokens,
    MaskWords,
    OneOf,
    RandomizeTokens,
    Schedule,
    SeqToSeq,
    ShuffleTokens,
    SwapField,
    WordDropout,
)
from lit_seq.core.types import IGNORE

FIELDS = {"text": Text(min_count=3, bos=True, eos=True, sentinels=20)}
PACKABLE = {
    "mask": [RandomizeTokens(ids="unigram"), MaskTokens((0.1, 0.9))],
    "spans": [WordDropout(), ShuffleTokens(), OneOf([MaskSpans(Schedule(0.5, 0.1, 4)), MaskTokens()])],
    "words": [MaskWords()],
    "causal": [CausalLM(), WordDropout(alpha=1)],
    "delete": [DeleteTokens(0.3), CausalLM()],
    "electra": [DetectReplaced()],
}
TRANSFORMS = PACKABLE | {"t5": [CorruptSpans()], "bart": [InfillSpans(), DeleteTokens()]}
BATCHINGS = {
    "buckets": Buckets(128),
    "static": Buckets(128, num_buckets=2, static_shapes=True),
    "split": Buckets(12),
    "packing": Packing(40, 120),
    "windows": Windows(16, 96, stride=10, concatenate=True),
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    data_dir, rng = tmp_path_factory.mktemp("augment"), np.random.default_rng(0)
    lines = [" ".join(f"w{n}" for n in rng.zipf(1.3, rng.integers(1, 30))) for _ in range(60)]
    (data_dir / "text.txt").write_text("\n".join(lines))
    return data_dir


def create_datamodule(data_dir, augment, batching, fields=FIELDS):
    path = data_dir / "text.txt"
    return SequenceDataModule(
        path, path, predict=path, fields=fields, batching=batching, augment=augment, cache_dir=data_dir
    )


def load_transformed_batches(data, split="train", world_size=1):
    """Return the transformed batches of one epoch from all ranks."""
    loaders = [data.loader(split, rank=rank, ranks=world_size) for rank in range(world_size)]
    return [data.on_after_batch_transfer(batch, 0) for loader in loaders for batch in loader]


def group_by_example(batches):
    """Return the input ids and labels of each example, by its index."""
    examples = {}
    for batch in batches:
        text, meta = batch["text"], batch["meta"]
        for segment, index in enumerate(batch["index"].tolist()):
            if "segment_ids" in meta:
                ids, labels = (text[key][meta["segment_ids"] == segment] for key in ("input_ids", "labels"))
            else:
                ids, labels = (
                    text["input_ids"][segment, : meta["lengths"]["text"][segment]],
                    text["labels"][segment],
                )
            if index >= 0:
                examples[index] = ids.tolist(), labels[labels != IGNORE].tolist() if meta["targets"] else []
    return examples


@pytest.mark.parametrize("name", sorted(TRANSFORMS.keys() - {"spans"}))
def test_result_depends_on_epoch_but_not_on_batching_or_world_size(data_dir, name):
    data = create_datamodule(data_dir, TRANSFORMS[name], Buckets(4096))
    expected = group_by_example(load_transformed_batches(data))
    assert len(expected) == 60
    assert group_by_example(load_transformed_batches(data)) != expected
    for batching in [Buckets(64), BATCHINGS["static"], *[Packing(40, 120)] * (name in PACKABLE)]:
        assert (
            group_by_example(
                load_transformed_batches(
                    create_datamodule(data_dir, TRANSFORMS[name], batching), world_size=3
                )
            )
            == expected
        )


@pytest.mark.parametrize(
    ("name", "batching"), [(a, b) for a in TRANSFORMS for b in BATCHINGS if b != "packing" or a in PACKABLE]
)
def test_loss_weight_gives_mean_over_targets_of_each_step(data_dir, name, batching):
    data, steps = create_datamodule(data_dir, TRANSFORMS[name], BATCHINGS[batching]), defaultdict(list)
    for batch in load_transformed_batches(data, world_size=3):
        targets = int((batch["text"]["labels"] != IGNORE).sum())
        assert targets > 0  # Otherwise the loss is NaN.
        if batch["loss_weight"] == 0:
            assert batch["meta"]["targets"] == 0
        else:
            steps[batch["meta"]["step"]].append((targets, float(batch["loss_weight"])))
    assert steps
    for step in steps.values():
        targets, weights = np.array(step).T
        assert weights == pytest.approx(3 * targets / targets.sum())
    for batch in load_transformed_batches(data, "val", world_size=3):
        assert batch["meta"]["targets"] == (batch["text"]["labels"] != IGNORE).sum()


def test_validation_has_fixed_masks_without_noise_and_prediction_is_unchanged(data_dir):
    data = create_datamodule(data_dir, [RandomizeTokens(1.0), MaskTokens()], Buckets(128))
    first = group_by_example(load_transformed_batches(data, "val"))
    assert group_by_example(load_transformed_batches(data, "val", world_size=2)) == first
    assert (
        group_by_example(
            load_transformed_batches(create_datamodule(data_dir, [MaskTokens()], Buckets(64)), "val")
        )
        == first
    )
    for batch in data.predict_dataloader():
        assert data.on_after_batch_transfer(batch, 0) is batch


def test_identical_lines_get_different_masks(tmp_path):
    (tmp_path / "text.txt").write_text((" ".join(map(str, range(60))) + "\n") * 64)
    masks = group_by_example(load_transformed_batches(create_datamodule(tmp_path, [MaskTokens()], Buckets())))
    assert len({tuple(labels) for _, labels in masks.values()}) == 64


def test_one_token_lines_give_finite_causal_loss_with_zero_weight(tmp_path):
    (tmp_path / "text.txt").write_text("a\nb\n")
    (batch,) = load_transformed_batches(
        create_datamodule(tmp_path, [CausalLM()], Buckets(), {"text": Text()})
    )
    labels = batch["text"]["labels"][:, 1:].flatten()
    assert torch.nn.functional.cross_entropy(torch.zeros(len(labels), 5), labels).isfinite()
    assert batch["loss_weight"] == 0


@pytest.mark.parametrize("tokenizer", ["chars", "bytes", "bpe"])
def test_mask_words_selects_whole_words_with_any_tokenizer(tmp_path, tokenizer):
    words = ["the", "quick", "brown", "fox"]
    (tmp_path / "text.txt").write_text(f"{' '.join(words)}\n" * 40)
    field = Text(tokenizer=tokenizer, eos=True, max_size=262 if tokenizer == "bpe" else None)
    data = create_datamodule(tmp_path, [MaskWords(0.25)], Packing(100, 400), {"text": field})
    targets = [
        data.vocab().decode(labels) for _, labels in group_by_example(load_transformed_batches(data)).values()
    ]
    assert max(map(len, targets)) > 1
    assert {"".join(tokens).strip(" Ġ") for tokens in targets} == set(words)


def test_swap_excludes_padding_rows():
    records = [{"a": f"{n} {n}", "b": f"{n} {n}"} for n in range(3)]
    fields, batching = {"a": Text(), "b": Text(vocab="a")}, Buckets(64, num_buckets=1, static_shapes=True)
    (batch,) = load_transformed_batches(
        SequenceDataModule(records, fields=fields, batching=batching, augment=[SwapField(field="b")])
    )
    is_example = batch["index"] >= 0
    assert not is_example.all()
    assert batch["meta"]["swapped"]["b"].equal(is_example)
    a, b = (batch[name]["input_ids"][is_example, 0] for name in fields)
    assert (a != b).all()
    assert a.sort().values.equal(b.sort().values)


def test_tags_move_with_shuffle_and_deletion_raises():
    records = [{"text": list("abcdefg"[:n]), "tags": list("ABCDEFG"[:n])} for n in range(2, 8)]
    fields = {"text": Text(bos=True), "tags": Tags()}
    data = SequenceDataModule(records, fields=fields, augment=[ShuffleTokens()])
    (batch,) = load_transformed_batches(data)
    tagged = batch["tags"] != IGNORE
    tokens = "".join(data.vocab("text").decode(batch["text"]["input_ids"][tagged]))
    assert tokens.upper() == "".join(data.vocab("tags").decode(batch["tags"][tagged]))
    assert "ba" in tokens
    with pytest.raises(ValueError, match="would misalign the tags in 'tags'"):
        SequenceDataModule(records, fields=fields, augment=[DeleteTokens()]).setup("fit")


def test_masking_objective_with_chars_field_raises():
    def transform_records(transform, **extra):
        records = [{"text": "a bc", "extra": "X Y"}]
        load_transformed_batches(
            SequenceDataModule(records, fields={"text": Text(), **extra}, augment=[transform])
        )

    for transform in (MaskTokens(), InfillSpans(), DetectReplaced()):
        with pytest.raises(ValueError, match="'chars' would leak them"):
            transform_records(transform, chars=Chars())
    transform_records(WordDropout(), chars=Chars())
    transform_records(CausalLM(), chars=Chars())
    transform_records(MaskTokens(), extra=Tags(target=False))


@pytest.mark.parametrize("objective", [SeqToSeq(), CorruptSpans(field="text"), InfillSpans(field="text")])
def test_t5_model_loss_is_independent_of_batching(objective):
    transformers = pytest.importorskip("transformers")
    records = [{"text": "a b c d e f"[: 2 * n + 1], "reply": "f e d c"[: 7 - n]} for n in range(6)]
    fields = {"text": Text(eos=True, sentinels=4), "reply": Text(eos=True, vocab="text")}

    def compute_mean_loss(batching):
        data = SequenceDataModule(records, records, fields=fields, batching=batching, augment=[objective])
        vocab = data.vocab()
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=len(vocab),
            d_model=8,
            d_kv=4,
            d_ff=8,
            num_layers=1,
            num_heads=2,
            pad_token_id=vocab.pad_id,
            decoder_start_token_id=vocab.pad_id,
        )
        model, batches = (
            transformers.T5ForConditionalGeneration(config).eval(),
            load_transformed_batches(data, "val"),
        )
        losses = [model(**batch["text"]).loss.item() for batch in batches]
        return np.average(losses, weights=[batch["meta"]["targets"] for batch in batches])

    assert compute_mean_loss(Buckets()) == pytest.approx(compute_mean_loss(Buckets(max_rows=1)), rel=1e-5)
