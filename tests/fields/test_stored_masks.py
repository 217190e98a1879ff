"""`Ids` with stored labels, loss masks and attention masks, and `Passthrough`."""

import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from support import load_steps, to_comparable
from torch.nn import functional as F

from lit_seq import Buckets, Encoder, Ids, Mixture, Numbers, Packing, Passthrough, SequenceDataModule, Text
from lit_seq.augment import CausalLM
from lit_seq.models.task import infer_task
from lit_seq.sources import Records, TokenFile

PADDED = [
    {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 7, 0]},
    {"input_ids": [0, 0, 4, 0], "attention_mask": [0, 0, 1, 1], "labels": [-100, -100, 4, 0]},
]


def create_module(train=PADDED, val=None, **settings):
    fields = {"text": Ids(column="input_ids", size=8, **settings)}
    return SequenceDataModule(train, val, fields=fields, augment=[CausalLM()], cache_dir="cache")


def read_examples(data, split="train", key="input_ids"):
    examples = {}
    for batch in data.loader(split):
        text = data.on_after_batch_transfer(batch, 0)["text"]
        for index, source, row, mask in zip(
            batch["index"], batch["meta"]["source"], text[key], text["attention_mask"], strict=True
        ):
            examples[int(source), int(index)] = row[mask].tolist()
    return [examples[key] for key in sorted(examples)]


def test_stored_padding_is_removed_by_default():
    assert read_examples(create_module()) == [[5, 6, 7], [4, 0]]
    assert read_examples(create_module(attention_mask=False)) == [[5, 6, 7, 0], [0, 0, 4, 0]]


def test_detected_mask_is_optional_in_other_corpora_and_splits():
    unpadded = [{"input_ids": [3, 0]}]
    data = create_module(Mixture({"unpadded": unpadded, "padded": PADDED}), unpadded)
    assert read_examples(data) == [[3, 0], [5, 6, 7], [4, 0]]
    assert read_examples(data, "val") == [[3, 0]]


def test_mask_only_in_evaluation_split_logs_warning(caplog):
    read_examples(create_module([{"input_ids": [3, 0]}], PADDED), "val")
    assert "Set attention_mask='attention_mask'" in caplog.text


def test_detected_mask_does_not_change_held_out_split():
    records = [{"input_ids": [i % 8, i // 8]} for i in range(64)]
    masked = [record | {"attention_mask": [1, 1]} for record in records]
    assert read_examples(create_module(masked, 0.3), "val") == read_examples(
        create_module(records, 0.3), "val"
    )


def test_labels_and_loss_mask_select_targets():
    records = [record | {"mask": [label != -100 for label in record["labels"]]} for record in PADDED]
    for data in (create_module(labels="labels"), create_module(records, loss_mask="mask")):
        assert [row[1:] for row in read_examples(data, key="labels")] == [[-100, 7], [0]]
        assert sum(batch["meta"]["targets"] for batch in data.loader("train")) == 2


def test_padding_is_removed_from_aligned_field_in_csv():
    Path("a.csv").write_text("ids,attention_mask,score\n5 6 0,1 1 0,1 2 9\n7 0 0,1 0 0,3\n")
    data = SequenceDataModule("a.csv", fields={"ids": Ids(size=8), "score": Numbers()})
    scores = [row[row >= 0].tolist() for batch in data.loader("train") for row in batch["score"]]
    assert sorted(scores) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": [1]}, "'attention_mask' must have one value for each of 4 ids, got 1"),
        ({"labels": [4]}, "'labels' must have one value for each of 2 ids, got 1"),
        ({"labels": [0, 0, 0, -100]}, "a label must be -100 or the id at its position, 4, got 0"),
    ],
)
def test_invalid_stored_column_raises_with_line(change, message):
    with pytest.raises(ValueError, match=f"line 2: in the field 'text', {message}"):
        read_examples(create_module([PADDED[0], PADDED[1] | change], labels="labels"))


def test_cache_entry_with_padding_is_rebuilt(monkeypatch):
    from lit_seq.fields import FieldEncoders

    get_state = FieldEncoders.state
    with monkeypatch.context() as release:
        release.setattr(Ids, "detect_mask_column", lambda *_: None)
        release.setattr(
            FieldEncoders, "state", lambda self: {k: v for k, v in get_state(self).items() if k != "revision"}
        )
        assert read_examples(create_module())[0] == [5, 6, 7, 0]
    with pytest.warns(UserWarning, match="building it again"):
        assert read_examples(create_module())[0] == [5, 6, 7]


@pytest.mark.parametrize(
    "values",
    [['a"b\\', "", "é\n\0,"], [2**62, -1, 0], [0.1, 1e300, 2.0], [True, False, True], [[{"a": "x"}], [], []]],
)
@pytest.mark.parametrize("batching", [Buckets(max_tokens=4), Packing(max_tokens=8, length=8)], ids=type)
def test_passthrough_returns_values_in_index_order(values, batching):
    records = [{"text": "w " * (3 - index), "id": value} for index, value in enumerate(values)]
    data = SequenceDataModule(records, fields={"text": Text(), "id": Passthrough()}, batching=batching)
    pairs = [
        pair
        for batch in data.loader("train")
        for pair in zip(batch["index"].tolist(), batch["id"], strict=True)
    ]
    assert json.dumps(sorted(pairs)) == json.dumps(list(enumerate(values)))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.batches = torch.nn.Embedding(10, 10), []

    def training_step(self, batch):
        self.batches.append(to_comparable({key: batch.get(key) for key in ("text", "id", "index")}))
        logits, labels = self.embedding(batch["text"]["input_ids"][:, :-1]), batch["text"]["labels"][:, 1:]
        return F.cross_entropy(logits.mT, labels) * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def add_labels(record):
    return {"labels": [-100, *record["input_ids"][1:]], "id": f"q{record['number']}"}


def create_run(source_type, labels="labels"):
    rows = np.random.default_rng(0).integers(1, 8, (30, 6)) * (np.arange(6) < np.arange(30)[:, None] % 4 + 3)
    fields = {"text": Ids(column="input_ids", size=8, labels=labels), "id": Passthrough()}
    if source_type == "npy":
        np.save("rows.npy", rows)
        source, fields = TokenFile("rows.npy", pad=0), {"text": Ids(size=8)}
    else:
        records = [
            {"input_ids": row.tolist(), "attention_mask": (row > 0).tolist(), "number": number}
            for number, row in enumerate(rows)
        ]
        source = (
            Records(records).filter(lambda record: record["number"] % 5, version=1).map(add_labels, version=1)
        )
    return SequenceDataModule(
        source, fields=fields, batching=Buckets(max_tokens=18), augment=[CausalLM()], seed=0
    )


def fit_model(data, max_steps, checkpoint=None):
    torch.manual_seed(0)
    model = Model()
    trainer = L.Trainer(
        max_steps=max_steps,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return model


@pytest.mark.parametrize(("source_type", "example_count"), [("records", 24), ("npy", 30)])
def test_run_resumes_exactly_and_two_ranks_partition_epoch(source_type, example_count):
    expected = fit_model(create_run(source_type), 10)
    fit_model(create_run(source_type), 3)
    resumed = fit_model(create_run(source_type), 10, "last.ckpt")
    assert resumed.batches == expected.batches[3:]
    assert torch.equal(resumed.embedding.weight, expected.embedding.weight)
    batches = [batch for step in load_steps(create_run(source_type), ranks=2) for batch in step]
    indices = torch.cat([batch["index"] for batch in batches])
    assert sorted(indices[indices >= 0].tolist()) == list(range(example_count))
    assert all(batch["text"]["input_ids"].all() for batch in batches)


def test_resume_with_added_labels_raises_and_serving_needs_none():
    fit_model(create_run("records", labels=None), 1)
    with pytest.raises(ValueError, match="other data or settings"):
        fit_model(create_run("records"), 2, "last.ckpt")
    fit_model(create_run("records"), 1)
    batch = Encoder.from_checkpoint("last.ckpt")([{"input_ids": [0, 3], "attention_mask": [0, 1], "id": "a"}])
    assert (batch["text"]["input_ids"].tolist(), batch["id"]) == ([[3]], ["a"])


@pytest.mark.parametrize("unmasked_index", [0, 2])
def test_mask_in_only_some_records_raises(unmasked_index):
    records = [*PADDED[:unmasked_index], {"input_ids": [3, 1]}, *PADDED[unmasked_index:]]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for train in (records, "a.jsonl"):
        with pytest.raises(ValueError, match=f"line {unmasked_index + 1}: 'attention_mask' must be in all"):
            read_examples(create_module(train))


def test_reference_task_ignores_passthrough():
    fields = {"id": Passthrough(), "text": Text()}
    task = infer_task(SequenceDataModule([{"id": "x", "text": "a b"}], fields=fields, augment=[CausalLM()]))
    assert (task.kind, task.text) == ("next", "text")
