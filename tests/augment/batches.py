"""Build synthetic padded or packed batches, and split batches into their segments."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lit_seq.augment import TransformPipeline
from lit_seq.core.types import IGNORE
from lit_seq.ops.hashing import fold_in
from lit_seq.vocab import Vocabulary, special_tokens

SPECIAL_TOKENS = special_tokens(bos=True, eos=True, mask=True, sentinels=20)
FIRST_ID, VOCAB_SIZE = len(SPECIAL_TOKENS), 1000
VOCAB = Vocabulary(
    [*SPECIAL_TOKENS, *(f"w{i}" for i in range(FIRST_ID, VOCAB_SIZE))],
    [50] * FIRST_ID + [1 + 5000 // i for i in range(1, VOCAB_SIZE - FIRST_ID + 1)],
)
UNK, PAD, BOS, EOS, MASK = VOCAB.unk_id, VOCAB.pad_id, VOCAB.bos_id, VOCAB.eos_id, VOCAB.mask_id


@dataclass(frozen=True)
class FakeFieldSpec:
    role: str = "text"
    follows: str | None = None
    pad: int = PAD
    prefix: tuple = (BOS,)
    suffix: tuple = (EOS,)
    special_ids: tuple = VOCAB.special_ids
    pad_left: bool = False
    first_position: int = 0

    @property
    def has_length(self):
        return self.role == "text"


def build_pipeline(*transforms, layout="padded", vocab=VOCAB, **fields):
    fields = {"text": FakeFieldSpec(pad_left=layout == "left"), **fields}
    return TransformPipeline(transforms, fields, dict.fromkeys(fields, vocab), packed=layout == "packed")


def generate_texts(count, max_length=40, seed=0):
    """Return ``count`` random texts of up to ``max_length`` tokens, with BOS, EOS and some UNK."""
    rng = np.random.default_rng(seed)
    bodies = [rng.integers(FIRST_ID, VOCAB_SIZE, rng.integers(0, max_length - 1)) for _ in range(count)]
    return [[BOS, *np.where(rng.random(len(body)) < 0.1, UNK, body).tolist(), EOS] for body in bodies]


def repeat_id_range(count, length):
    """Return ``count`` copies of a text of ``length`` consecutive non-special ids."""
    return [list(range(FIRST_ID, FIRST_ID + length))] * count


def collate_values(values, fill_value, layout="padded", extra_width=0):
    """Pad or pack ``values``, one list per segment, into [R, W]."""
    width, rows = max(map(len, values)) + extra_width, values
    if layout == "packed":
        width, rows = 2 * width, [[]]
        for value in values:
            if len(rows[-1]) + len(value) > width:
                rows.append([])
            rows[-1] += value
    pad_left = layout == "left"
    padding = [[fill_value] * (width - len(row)) for row in rows]
    return torch.from_numpy(
        np.array([pad + row if pad_left else row + pad for row, pad in zip(rows, padding, strict=True)])
    )


def build_batch(
    rows,
    layout="padded",
    *,
    index=None,
    split="train",
    seed=1,
    step=0,
    extra_width=0,
    prompt_length=0,
    pad=PAD,
):
    """Build a batch with two subwords per word and no loss on the first ``prompt_length`` tokens."""

    def build_tensor(get_value, fill_value):
        values = [
            [get_value(segment, position) for position in range(len(row))] for segment, row in enumerate(rows)
        ]
        return collate_values(values, fill_value, layout, extra_width)

    index = torch.arange(len(rows)) if index is None else torch.tensor(index)
    meta = {
        "split": split,
        "step": step,
        "targets": 1,
        "key": fold_in(torch.tensor([seed]), index),
        "lengths": {"text": torch.tensor([len(row) for row in rows])},
        "word_ids": {"text": build_tensor(lambda _, position: (position + 1) // 2, -1)},
    }
    if prompt_length:
        meta["scored"] = {"text": build_tensor(lambda _, position: position >= prompt_length, False)}
    if layout == "packed":
        meta["segment_ids"], meta["positions"] = (
            build_tensor(lambda segment, _: segment, -1),
            build_tensor(lambda _, position: position, 0),
        )
    text = {
        "input_ids": collate_values(rows, pad, layout, extra_width),
        "attention_mask": build_tensor(lambda *_: True, False),
    }
    return {"text": text, "index": index, "meta": meta}


def split_segments(batch, values=None, field="text"):
    """Split [R, W] ``values``, by default the input ids, into one unpadded list per segment."""
    values = batch[field]["input_ids"] if values is None else values
    unpadded = values[batch[field]["attention_mask"]]
    return [part.tolist() for part in unpadded.split(batch["meta"]["lengths"][field].tolist())]


def get_labels(batch, decoder=False):
    labels = batch["text"].get("labels")
    if labels is None:
        return [[] for _ in batch["index"]]
    return [row[row != IGNORE].tolist() for row in labels] if decoder else split_segments(batch, labels)


def count_tokens(rows, prompt_length=0):
    def count_matches(predicate):
        return torch.tensor(
            [sum(predicate(position, token) for position, token in enumerate(row)) for row in rows]
        )

    return SimpleNamespace(
        length=count_matches(lambda *_: True),
        scored=count_matches(lambda position, _: position >= prompt_length),
        continuations=count_matches(lambda position, _: position >= max(prompt_length, 1)),
        maskable=count_matches(lambda position, token: position >= prompt_length and token >= FIRST_ID),
    )


def move_batch(device, batch):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def passes_chi_squared(observed, expected):
    """Return whether ``observed`` is proportional to ``expected``, within about five standard deviations."""
    observed, expected = np.asarray(observed, float), np.asarray(expected, float)
    expected = np.broadcast_to(expected, observed.shape)
    expected = expected / expected.sum() * observed.sum()
    return ((observed - expected) ** 2 / expected).sum() < observed.size + 5 * (2 * observed.size) ** 0.5
