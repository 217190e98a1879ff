"""Verification under DDP and FSDP, and ``loss_weight`` from counts that the ranks exchange."""

import lightning as L
import pytest
import torch
from attention.architectures import create_model
from attention.packed_runs import VOCAB_SIZE, assert_close, compute_unpacked, create_data
from attention.test_selection import QUIET, LanguageModel
from lightning.pytorch.strategies import ModelParallelStrategy
from resume.processes import values_of

from lit_seq import Buckets, Packing
from lit_seq.augment import MaskWords
from lit_seq.loading.loss_weights import BatchTargetCounter


class ShardedLanguageModel(LanguageModel):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for module in (*self.model.model.layers, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, text):
        return self.model(**text).loss

    def training_step(self, batch):
        return self(batch["text"]) * batch["loss_weight"]


def train_sharded():
    strategy = ModelParallelStrategy(2, 1, process_group_backend="gloo")
    trainer = L.Trainer(devices=2, strategy=strategy, max_steps=1, limit_val_batches=0, **QUIET)
    module, data = ShardedLanguageModel(create_model("mistral", VOCAB_SIZE)), create_data(Packing(24, 48))
    trainer.fit(module, data)
    return module.model.lm_head.weight.full_tensor().detach()


@pytest.mark.slow
def test_fsdp_step_equals_the_unpacked_step():
    model = create_model("mistral", VOCAB_SIZE)
    _, gradients = compute_unpacked(model)
    assert_close(values_of(2, train_sharded)[0], model.lm_head.weight.detach() - 0.1 * gradients[-1])


def train_on_cuda(strategy):
    module = LanguageModel(create_model("mistral", VOCAB_SIZE))
    trainer = L.Trainer(devices=1, strategy=strategy, max_steps=1, **QUIET | {"accelerator": "cuda"})
    trainer.fit(module, create_data(Packing(24, 96)))
    return trainer.strategy.lightning_module_state_dict()["model.lm_head.weight"].cpu()


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_step_over_nccl_equals_the_unpacked_step(strategy):
    model = create_model("mistral", VOCAB_SIZE)
    _, gradients = compute_unpacked(model)
    assert_close(
        values_of(1, train_on_cuda, strategy)[0], model.lm_head.weight.detach() - 0.1 * gradients[-1]
    )


class WeightRecorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.weights = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, batch_idx):
        self.weights.append(float(batch["loss_weight"]))
        if batch_idx == 1 and self.global_rank == 0:  # it must neither hang nor start in the middle
            self.inspected_count = sum(1 for _ in self.trainer.datamodule.train_dataloader())
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_word_data():
    return create_data(Buckets(20), augment=[MaskWords(0.4)])


def record_weights(has_trainer):
    """Return this rank's weights, and the most batches whose targets it counted at once."""
    data, counted = create_word_data(), []
    count_targets = BatchTargetCounter.count_targets
    BatchTargetCounter.count_targets = lambda self, table, epoch, steps: (
        counted.append(len(steps)) or count_targets(self, table, epoch, steps)
    )
    if not has_trainer:
        return [float(batch["loss_weight"]) for batch in data.iterate_batches("train")], counted[0]
    module = WeightRecorder()
    L.Trainer(devices=2, max_epochs=1, accumulate_grad_batches=2, limit_val_batches=0, **QUIET).fit(
        module, data
    )
    assert module.global_rank or module.inspected_count == len(module.weights)
    return module.weights, counted[0]


@pytest.mark.parametrize(("has_trainer", "accumulation"), [(True, 2), (False, 1)])
def test_ranks_count_only_their_own_targets_and_get_the_same_weights(has_trainer, accumulation):
    data = create_word_data()
    for rank, (weights, counted_batches) in enumerate(values_of(2, record_weights, has_trainer)):
        loader = data.loader("train", rank=rank, ranks=2, accumulation=accumulation)
        assert weights == [float(batch["loss_weight"]) for batch in loader]
        assert len(set(weights)) > 1
        assert counted_batches == len(loader)
