"""The copies and device operations that a batch costs, and the transfer hooks of the DataModule."""

import gc
import io
import logging
import pickle
import weakref
from collections import Counter
from itertools import islice

import lightning as L
import numpy as np
import pytest
import torch
from augment.test_lookahead import assert_batches_equal
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_seq import Buckets, Packing, SequenceDataModule, Text, Windows, augment
from lit_seq.loading import transfer

META = torch.device("meta")
BATCHINGS = {
    "buckets": Buckets(2048),
    "packing": Packing(256, 2048),
    "windows": Windows(256, 2048, concatenate=True),
}
PACKABLE = [
    *("MaskTokens", "MaskWords", "MaskSpans", "RandomizeTokens", "WordDropout"),
    *("DeleteTokens", "ShuffleTokens", "CausalLM", "DetectReplaced"),
]
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like)
UNPACKABLE = ["CorruptSpans", "InfillSpans", "SwapField"]


class DeviceOperationCounter(TorchDispatchMode):
    """Count the operations with a tensor on the meta device, except views and uninitialized allocations."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        devices = {value.device.type for value in tree_leaves((args, result)) if torch.is_tensor(value)}
        if "meta" in devices and not operator.is_view and operator.overloadpacket not in ALLOCATIONS:
            self.counts["copies" if "cpu" in devices else "operations"] += 1
        return result


@pytest.fixture(scope="module")
def create_data(tmp_path_factory):
    data_dir, rng = tmp_path_factory.mktemp("device"), np.random.default_rng(0)
    lengths = rng.lognormal(3.5, 0.9, 6000).astype(int).clip(1, 250)
    lines = (" ".join(f"w{word}" for word in rng.integers(0, 99, length)) for length in lengths)
    (path := data_dir / "train.txt").write_text("\n".join(lines))

    def create(transform, batching="buckets", data_class=SequenceDataModule):
        fields = {"text": Text(eos=True, sentinels=20)}
        options = {"fields": fields, "batching": BATCHINGS[batching], "cache_dir": data_dir / "cache"}
        return data_class(str(path), augment=[transform], **options)

    return create


def count_per_batch(data):
    """Return the mean counts over an epoch, without those of a packed batch's attention inputs."""
    lookahead = data.pipeline.lookahead
    with DeviceOperationCounter() as counter, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            type(data.pipeline), "apply_transforms", lambda _, batch, __: lookahead.apply_transforms(batch)
        )
        batch_count = sum(1 for _ in data.iterate_batches("train", device=META))
    assert batch_count > 100
    return {name: count / batch_count for name, count in counter.counts.items()}


@pytest.mark.parametrize(
    ("name", "batching"),
    [(name, batching) for name in PACKABLE for batching in ("buckets", "packing")]
    + [(name, "buckets") for name in UNPACKABLE]
    + [("MaskTokens", "windows")],
)
def test_mean_device_operations_per_batch_are_within_budget(create_data, name, batching):
    counts = count_per_batch(create_data(getattr(augment, name)(), batching))
    assert 1 <= counts["copies"] < 1.02  # A transform also copies its lookup tables, once.
    assert counts["operations"] <= (15 if name == "MaskTokens" else 40)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "batching"), [("MaskSpans", "packing"), ("DeleteTokens", "packing"), ("CorruptSpans", "buckets")]
)
def test_iterated_batches_equal_separately_transformed_batches(create_data, name, batching, device):
    data = create_data(getattr(augment, name)(), batching)
    expected = [data.on_after_batch_transfer(batch, 0) for batch in data.loader("train").batches(0, stop=40)]
    assert_batches_equal(list(islice(data.iterate_batches("train", device=device), 40)), expected)


class RecordBatches(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def edit_ids(batch):
    batch["text"]["input_ids"].data[:, 0] = 50  # Leaves the version counter unchanged.
    return batch


class EditBeforeTransfer(SequenceDataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return edit_ids(batch)


class EditInTransfer(SequenceDataModule):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return edit_ids(super().transfer_batch_to_device(batch, device, dataloader_idx))


class EditAfterTransfer(SequenceDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return super().on_after_batch_transfer(edit_ids(batch), dataloader_idx)


class ModelWithTransfer(RecordBatches):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return edit_ids(super().transfer_batch_to_device(batch, device, dataloader_idx))


def fit_model(model, data, accelerator="cpu"):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator=accelerator, devices=1, max_steps=8, **options).fit(model, datamodule=data)
    return model.batches


@pytest.mark.filterwarnings("ignore:You have overridden `transfer_batch_to_device` in `LightningModule` but")
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("model_class", "data_class"),
    [
        (RecordBatches, SequenceDataModule),
        (RecordBatches, EditBeforeTransfer),
        (RecordBatches, EditInTransfer),
        (RecordBatches, EditAfterTransfer),
        (ModelWithTransfer, SequenceDataModule),
    ],
)
def test_trainer_transforms_the_result_of_overridden_hooks(
    create_data, monkeypatch, model_class, data_class, accelerator
):
    if accelerator == "cpu":
        monkeypatch.setattr("lit_seq.device_hooks.can_use_single_copy", lambda *_: True)
    reference = create_data(augment.MaskTokens(0.9))
    batches = reference.loader("train").batches(0, stop=8)
    if (model_class, data_class) != (RecordBatches, SequenceDataModule):
        batches = map(edit_ids, batches)
    expected = [reference.pipeline.transforms(batch) for batch in batches]
    data = create_data(augment.MaskTokens(0.9), data_class=data_class)
    assert_batches_equal(fit_model(model_class(), data, accelerator), expected)


@pytest.mark.filterwarnings("ignore:You have overridden `transfer_batch_to_device` in `LightningModule` but")
def test_single_copy_is_restored_for_a_model_without_a_transfer_hook(create_data):
    data = create_data(augment.MaskTokens())
    fit_model(ModelWithTransfer(), data)
    data = pickle.loads(pickle.dumps(data))
    fit_model(RecordBatches(), data)
    with DeviceOperationCounter() as counter:
        data.transfer_batch_to_device(next(data.loader("train").batches(0)), META, 0)
    assert counter.counts["copies"] == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_single_copy_gives_independent_tensors_with_the_same_values(device):
    values = torch.arange(15).view(3, 5)
    batch = {
        "mask": values > 6,
        "text": {"ids": values, "empty": values[:0], "strided": values[:1, 2]},
        "weight": torch.tensor(0.3, dtype=torch.bfloat16),
        "meta": {"split": "train", "size": (1, 2)},
    }
    moved = transfer.copy_through_buffer(batch, torch.device(device))
    assert_batches_equal(moved, batch)
    assert moved["text"]["ids"].untyped_storage().nbytes() == values.nbytes
    torch.save(moved, io.BytesIO())


def test_transferred_tensors_are_freed_without_garbage_collection():
    gc.disable()
    try:
        moved = transfer.copy_through_buffer({"text": {"ids": torch.ones(4)}}, torch.device("cpu"))
        storage = weakref.ref(moved.pop("text")["ids"].untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "value",
    [[torch.ones(2)], pack_sequence([torch.ones(2)]), torch.ones(2, 3).T, torch.ones(2, requires_grad=True)],
    ids=["list", "object", "transposed", "gradient"],
)
def test_batch_with_other_values_is_transferred_by_lightning(create_data, value):
    moved = create_data(None).transfer_batch_to_device({"ids": torch.ones(2), "value": value}, META, 0)
    actual, expected = tree_leaves(moved["value"])[0], tree_leaves(value)[0]
    assert moved["ids"].is_meta
    assert (actual.device, actual.stride()) == (META, expected.stride())
    assert actual.requires_grad == expected.requires_grad


def test_single_copy_is_rejected_if_it_changes_values(monkeypatch, caplog):
    verify = transfer._verify_single_copy.__wrapped__
    assert verify(torch.device("cpu"))
    monkeypatch.setattr(torch, "_foreach_copy_", lambda tensors, _: torch._foreach_zero_(tensors))
    with caplog.at_level(logging.WARNING, "lit_seq"):
        assert not verify(torch.device("cpu"))
    assert "copied to cpu separately" in caplog.text


@pytest.mark.cuda
def test_cuda_batches_are_correct_without_synchronization_while_the_device_is_busy(create_data):
    data, device = create_data(augment.MaskTokens()), torch.device("cuda")
    expected = [data.pipeline.transforms(batch) for batch in data.loader("train").batches(0)]
    assert transfer.can_use_single_copy({}, device)
    torch.cuda._sleep(2**31)  # Keeps every copy in flight.
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = list(data.iterate_batches("train", device=device))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_batches_equal(actual, expected)


@pytest.mark.cuda
def test_overridden_transfer_hook_receives_pinned_tensors(create_data):
    data = create_data(None, data_class=EditInTransfer)
    fit_model(RecordBatches(), data, "cuda")
    assert next(iter(data.loader("train")))["text"]["input_ids"].is_pinned()
