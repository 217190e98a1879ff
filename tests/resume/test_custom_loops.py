"""Training without a Trainer: in a plain PyTorch loop, and with Fabric."""

from itertools import batched, chain, count, islice
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from resume.processes import run_on_ranks, values_of
from resume.runs import EXAMPLE_COUNT, Model, RunConfig, assert_tensors_close, create_datamodule
from support import create_tagged_lines, write_corpus
from torch.nn import functional as F

from lit_seq import Buckets, SequenceDataModule
from lit_seq.callbacks import seed_batch


def load_example_indices(path, before_launch, loader_options):
    data = SequenceDataModule(path, batching=Buckets(4), cache_dir=path.parent)
    if before_launch:
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
    loader = data.loader("train", **loader_options)
    if before_launch:
        dist.init_process_group("gloo", f"file://{path}.rendezvous", world_size=2, rank=rank)
    return sorted(index for batch in loader for index in batch["index"].tolist())


def test_epoch_is_sharded_across_process_group():
    first, second = values_of(2, load_example_indices, write_corpus(create_tagged_lines([2] * 8)), False, {})
    assert (len(first), sorted(first + second)) == (4, list(range(8)))


def test_loader_created_before_launch_raises_unless_world_size_is_explicit():
    for result in run_on_ranks(2, load_example_indices, write_corpus(create_tagged_lines([2] * 8)), True, {}):
        assert "each of the 2 ranks would get every example" in result.error
    assert (
        values_of(2, load_example_indices, write_corpus(create_tagged_lines([2] * 8)), True, {"ranks": 1})
        == [list(range(8))] * 2
    )


def train_step(model, optimizer, batches, seed, backward=torch.Tensor.backward):
    for batch in batches:
        seed_batch(batch, seed)
        logits = model(batch["text"])
        loss = F.cross_entropy(logits.flatten(0, 1), batch["text"]["labels"].flatten())
        backward(loss * batch["loss_weight"] / len(batches))
    optimizer.step()
    optimizer.zero_grad()


def create_state(directory, **options):
    data = create_datamodule(directory, **options)
    model = Model(len(data.vocab()), optimizer="sgd")
    return {"lit_seq": data, "model": model, "optimizer": model.configure_optimizers()}


def train_plain_loop(state, step_count):
    data, model, optimizer = state.values()
    epochs = chain.from_iterable(data.iterate_batches("train", accumulation=2) for _ in count())
    for batches in islice(batched(epochs, 2), step_count):
        train_step(model, optimizer, batches, data.seed)
    return dict(model.named_parameters())


def train_with_trainer(directory, step_count, **options):
    run = RunConfig(directory, accumulate_grad_batches=2, optimizer="sgd", trainer={"max_steps": step_count})
    trainer, model, data = run.replace(data=options).create_components()
    trainer.fit(model, datamodule=data)
    return dict(model.named_parameters())


@pytest.mark.parametrize("options", [{}, {"skip_steps": [range(2, 3)]}], ids=["plain", "schedule"])
def test_plain_loop_resumes_from_every_step_to_weights_of_trainer(tmp_path, options):
    expected, state = train_with_trainer(tmp_path, 9, **options), create_state(tmp_path, **options)
    assert len(state["lit_seq"].loader("train", accumulation=2)) < 2 * 8  # the run crosses an epoch's end
    for _ in range(9):
        weights = train_plain_loop(state, 1)
        torch.save({name: each.state_dict() for name, each in state.items()}, "last.pt")
        state = create_state(tmp_path, **options)
        for name, saved in torch.load("last.pt", weights_only=True).items():
            state[name].load_state_dict(saved)
    assert_tensors_close(weights, expected)
    assert (
        SequenceDataModule.from_checkpoint("last.pt").vocab().fingerprint
        == state["lit_seq"].vocab().fingerprint
    )


def test_loader_created_before_load_resumes_and_allowed_change_continues_epoch(tmp_path):
    data = create_datamodule(tmp_path)
    expected = [batch["index"].tolist() for batch in data.train_dataloader().batches(1)]
    data.train_dataloader().set_epoch(1)
    list(islice(data.train_dataloader(), 3))
    state, resumed = data.state_dict(), create_datamodule(tmp_path)
    loader = resumed.train_dataloader()
    resumed.load_state_dict(state)
    assert [batch["index"].tolist() for batch in loader] == expected[3:]

    changed = create_datamodule(tmp_path, batching=Buckets(64), allow_changes=["batching"])
    changed.load_state_dict(state)
    batches = list(changed.iterate_batches("train"))
    assert {batch["meta"]["epoch"] for batch in batches} == {1}
    indices = chain(*expected[:3], *(batch["index"].tolist() for batch in batches))
    assert sorted(indices) == list(range(EXAMPLE_COUNT))


def train_with_fabric(directory, path, max_steps):
    fabric = L.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    state = create_state(directory) | {"step": 0}
    data, module = state["lit_seq"], state["model"]
    state["model"], state["optimizer"] = fabric.setup(module, state["optimizer"])
    if Path(path).exists():
        fabric.load(path, state)
    epochs = chain.from_iterable(data.iterate_batches("train", device=fabric.device) for _ in count())
    for batch in islice(epochs, max_steps - state["step"]):
        train_step(state["model"], state["optimizer"], [batch], data.seed, fabric.backward)
        state["step"] += 1
    fabric.save(path, state)
    return dict(module.named_parameters())


def test_fabric_on_two_ranks_resumes_exactly_and_matches_trainer_on_one(tmp_path):
    reference = train_with_trainer(tmp_path, 9)
    expected = values_of(2, train_with_fabric, tmp_path, "uninterrupted.ckpt", 9)[0]
    assert_tensors_close(expected, reference, 1e-6)
    values_of(2, train_with_fabric, tmp_path, "last.ckpt", 4)
    assert_tensors_close(values_of(2, train_with_fabric, tmp_path, "last.ckpt", 9)[0], expected)
