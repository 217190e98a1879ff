import torch

from lit_seq.ops import lengths_to_mask, mask_renormalize, pad

assert pad([[[1], [2, 3]], [[4]]]).tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
prompts = pad([torch.tensor([5, 6, 7]), torch.tensor([8])], fill=1, side="left", shape=(None, 4))
assert prompts.tolist() == [[1, 5, 6, 7], [1, 1, 1, 8]]

weights = mask_renormalize(torch.full((2, 4), 0.25), lengths_to_mask([2, 0], width=4))
assert weights.tolist() == [[0.5, 0.5, 0, 0], [0, 0, 0, 0]]

from lit_seq.ops import stripe

words = 5
chart = torch.zeros(words + 1, words + 1)
chart.diagonal(1).fill_(1)
for width in range(2, words + 1):
    n = words + 1 - width
    left = stripe(chart, n, width - 1, (0, 1))
    right = stripe(chart, n, width - 1, (1, width), vertical=True)
    chart.diagonal(width).copy_((left * right).sum(1))
assert chart[0, words] == 14

from lit_seq.ops import kmeans

assert kmeans([3, 50, 4, 52, 20], k=3) == ([3.5, 20, 51], [[0, 2], [4], [1, 3]])

from lit_seq.store import RecordFile, merge_records, write_records

write_records("a.records", {"ids": [[1, 2], [3]], "notes": [{"scores": torch.ones(2)}]})
write_records("b.records", {"ids": [[9]]})
merge_records("all.records", ["a.records", "b.records"])

records = RecordFile("all.records")
assert list(records["ids"]) == [[1, 2], [3], [9]]
assert records["notes"][0]["scores"].tolist() == [1, 1]
