from lit_seq import Buckets, SequenceDataModule, Text
from lit_seq.augment import MaskTokens

data = SequenceDataModule(
    {"text": ["Files, records or a datasets.Dataset go here."]},
    fields={"text": Text(tokenizer="distilbert/distilbert-base-uncased")},
    batching=Buckets(max_tokens=8192),
    augment=[MaskTokens(ratio=0.15)],
)
batch = data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0)
assert set(batch["text"]) == {"input_ids", "attention_mask", "labels"}
