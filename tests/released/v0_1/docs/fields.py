from lit_seq import Chars, Label, SequenceDataModule, Tags, Text

records = [
    {"text": "We saw Oslo", "tags": "O O LOC", "topic": "travel"},
    {"text": "Ada counts", "tags": "PER O", "topic": "science"},
]
fields = {"text": Text(bos=True), "tags": Tags(), "chars": Chars(), "topic": Label()}
data = SequenceDataModule(train=records, fields=fields, cache_dir="cache")

assert list(data.vocab("tags")) == ["LOC", "O", "PER"]
data.setup("fit")
batch = next(iter(data.train_dataloader()))
print(batch["text"]["input_ids"], batch["tags"], batch["chars"].shape, batch["topic"])

pairs = [{"de": "ein kleines Haus", "en": "a little house"}]
joint = {"de": Text(tokenizer="bpe", max_size=300), "en": Text(vocab="de", bos=True, eos=True)}
data = SequenceDataModule(train=pairs, fields=joint, cache_dir="cache")
assert data.vocab("de") == data.vocab("en")
