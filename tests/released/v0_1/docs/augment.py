from pathlib import Path

from lit_seq import SequenceDataModule, Text
from lit_seq.augment import MaskTokens, RandomizeTokens

Path("train.txt").write_text("the cat sat on the mat and the dog lay by it\n" * 8)
data = SequenceDataModule("train.txt", augment=[RandomizeTokens(ratio=0.1), MaskTokens(ratio=0.25)])

batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)  # a Trainer does this itself
assert (batch["text"]["labels"] != -100).sum(1).tolist() == [3] * 8

data = SequenceDataModule("train.txt", augment=[MaskTokens(ratio=(0.0, 1.0), mask_share=1)])
batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
noise_level = batch["meta"]["ratio"]["text"]  # float32, one for each entry of batch["index"]

from lit_seq.augment import Chain, CorruptSpans, DeleteTokens, OneOf, ShuffleTokens

data = SequenceDataModule(
    "train.txt",
    fields={"text": Text(eos=True, sentinels=100)},
    augment=[
        OneOf([CorruptSpans(0.15, mean_length=3), CorruptSpans(0.5, mean_length=12)], weights=[3, 1]),
        Chain([ShuffleTokens(), DeleteTokens()], p=0.2),
    ],
)
data.setup("fit")

from dataclasses import dataclass

from lit_seq import Ids
from lit_seq.augment import CausalLM, Context, Tokens, Transform


@dataclass(frozen=True)
class Transpose(Transform):
    semitones: int = 5

    def apply(self, tokens: Tokens, context: Context) -> Tokens:
        shift = context.integers("shift", -self.semitones, self.semitones + 1)  # one for each tune
        pitches = tokens.clean + tokens.segments.spread(shift)  # padded or packed
        return tokens.rewrite(tokens.editable, pitches)


tunes = [{"notes": [60, 64, 67, 72]}] * 16
data = SequenceDataModule(tunes, fields={"notes": Ids(size=128)}, augment=[Transpose(), CausalLM()])
notes = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)["notes"]

assert (notes["input_ids"].diff() == notes["input_ids"].new_tensor([4, 3, 5])).all()
assert len(notes["input_ids"][:, 0].unique()) > 1
assert notes["labels"][:, 1:].equal(notes["input_ids"][:, 1:])

import torch

from lit_seq.ops import mask_tokens, randomize_tokens

ids = torch.tensor([2, 5, 6, 7, 8, 3, 1, 1])
generator = torch.Generator().manual_seed(0)
assert (mask_tokens(ids, 4, ratio=0.5, protected=[1, 2, 3], generator=generator) == 4).sum() == 2
noisy = randomize_tokens(ids, 5, 100, ratio=(0.1, 1.0), mask=ids != 1, protected=[2, 3], generator=generator)
