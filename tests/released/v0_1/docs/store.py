from pathlib import Path

from lit_seq import Text
from lit_seq.build import Builder, list_cache
from lit_seq.sources import PlainText

Path("train.txt").write_text("b a\n\nb c\n")
builder = Builder({"text": Text()}, "cache")
codecs, (store,) = builder.fit([PlainText("train.txt")])  # builder.encode(source, codecs) for other splits

column = store.columns["text"]
assert column.values.tolist() == [3, 4, 3, 5] and column.offsets.tolist() == [0, 2, 4]
assert codecs["text"].decode(column.values[2:4]) == "b c"
assert store.origins([1])[1].tolist() == [3]  # the second example is on line 3
assert all(entry.verify() is None for entry in list_cache("cache"))
