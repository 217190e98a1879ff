from lit_seq import Buckets, SequenceDataModule
from lit_seq.augment import MaskTokens

texts = {"text": ["a b c", "d e", "f g h i j k l"]}
data = SequenceDataModule(texts, val=texts, batching=Buckets(max_tokens=8), augment=[MaskTokens()])
for batch in data.val_dataloader():  # with a Trainer, Lightning does both steps
    batch = data.on_after_batch_transfer(batch, 0)
    assert set(batch["text"]) == {"input_ids", "attention_mask", "labels"}

from lit_seq import Packing
from lit_seq.augment import CausalLM

data = SequenceDataModule({"text": ["a b c", "d e"]}, batching=Packing(length=6), augment=[CausalLM()])
batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
assert batch["text"]["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0]]
assert batch["meta"]["segment_ids"].tolist() == [[0, 0, 0, 1, 1, -1]]
assert batch["meta"]["cu_seqlens"].tolist() == [0, 3, 5]  # boundaries among the real tokens

from lit_seq import Windows

data = SequenceDataModule({"text": ["a b c d e"]}, batching=Windows(length=3, stride=1))
(batch,) = data.train_dataloader()
assert sorted(data.decode(batch["text"]["input_ids"])) == ["a b c", "b c d", "c d e"]

from collections import Counter

from lit_seq import Mixture

corpora = {"small": {"text": ["rare words"] * 10}, "large": {"text": ["common words"] * 1000}}
data = SequenceDataModule(Mixture(corpora, weights={"small": 1, "large": 1}), val=corpora)
sources = Counter(source for batch in data.train_dataloader() for source in batch["meta"]["source"].tolist())
assert sources == {0: 1000, 1: 1000}
assert list(data.val_dataloader()) == ["small", "large"]  # named sets are reported apart
