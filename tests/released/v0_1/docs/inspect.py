from pathlib import Path

from lit_seq import Buckets, SequenceDataModule
from lit_seq.augment import MaskTokens
from lit_seq.inspection import inspect, replay

Path("train.txt").write_text("".join(f"{'very ' * (n % 9)}short line {n}\n" for n in range(200)))
Path("val.txt").write_text("short line 0\nan unseen line\n")
data = SequenceDataModule("train.txt", "val.txt", batching=Buckets(64), augment=[MaskTokens()])

report = inspect(data, ranks=2, accumulation=2)
report.save("data.html")
assert report.splits["val"].duplicates.examples == 1

for batch in replay(data, 3, ranks=2, accumulation=2).batches:
    print(batch.rank, batch.loss_weight, [str(row.origin) for row in batch.rows])
