from pathlib import Path

from lit_seq import Label, SequenceDataModule, Text
from lit_seq.sources import Tsv

Path("reviews.txt").write_text('a "fine" film\tgood\nfar too long\tbad\n')

reviews = Tsv("reviews.txt", columns=["text", "label"])
data = SequenceDataModule(train=reviews, fields={"text": Text(), "label": Label()}, cache_dir="cache")
assert len(data.vocab("label")) == 2

for chunk in reviews.read(["text"]):  # what the fields are given
    print(chunk.line, chunk.table["text"].to_pylist())

from lit_seq.sources import Reader


def dialogue():
    for line in Path("play.log").read_text().splitlines():
        speaker, words = line.split(": ", 1)
        yield {"text": words, "label": speaker}


Path("play.log").write_text("ANNA: who is there\nBEN: only me\n")
fields = {"text": Text(), "label": Label()}
data = SequenceDataModule(train=dialogue, fields=fields, cache_dir="cache")
data = SequenceDataModule(
    train=Reader(dialogue, version=1, paths="play.log"), fields=fields, cache_dir="cache"
)
assert len(data.vocab("label")) == 2
