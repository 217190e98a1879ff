"""Every stock callback and Trainer argument, classified by how it affects a resumed run."""

from itertools import islice

import lightning as L
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torchmetrics import MeanMetric, SumMetric


class UnfreezeBackbone(stock.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone, train_bn=False)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.backbone, optimizer)


class AverageEachEpoch(stock.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


def scale_bias(trainer, model):
    model.out.bias.data *= 0.9


def create_pruning(**options):
    return stock.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2, **options)


def create_features():
    """Return the Trainer's arguments, and optionally the "model" class, by feature.

    A key is a callback, a Trainer argument or "model", and optionally ": variant".
    """
    callbacks = {
        "BackboneFinetuning": stock.BackboneFinetuning(1, train_bn=False),
        "BaseFinetuning": UnfreezeBackbone(),
        "BatchSizeFinder": stock.BatchSizeFinder(init_val=4, max_val=8),
        "DeviceStatsMonitor": stock.DeviceStatsMonitor(),
        "EarlyStopping": stock.EarlyStopping("val_loss", min_delta=10, patience=2),
        "EMAWeightAveraging": stock.EMAWeightAveraging(decay=0.5),
        "LambdaCallback": stock.LambdaCallback(on_train_epoch_end=scale_bias),
        "LearningRateFinder": stock.LearningRateFinder(1e-3, 0.1, num_training_steps=13),
        "LearningRateMonitor": stock.LearningRateMonitor(),
        "ModelCheckpoint": stock.ModelCheckpoint("best", monitor="val_loss", save_top_k=2),
        "ModelPruning": create_pruning(),
        "ModelPruning: masks in the checkpoint": create_pruning(
            make_pruning_permanent=False, use_global_unstructured=False, use_lottery_ticket_hypothesis=False
        ),
        "OnExceptionCheckpoint": stock.OnExceptionCheckpoint("run"),
        "SpikeDetection": stock.SpikeDetection(window=3, atol=100),
        "StochasticWeightAveraging": stock.StochasticWeightAveraging(0.05, 2, annealing_epochs=3),
        "ThroughputMonitor": stock.ThroughputMonitor(lambda batch: len(batch["index"])),
        "Timer": stock.Timer({"weeks": 1}, interval="epoch"),
        "WeightAveraging": AverageEachEpoch(),
    }
    return {name: {"callbacks": [callback]} for name, callback in callbacks.items()} | {
        "BaseFinetuning: two ranks": {"callbacks": [UnfreezeBackbone()], "devices": 2},
        "EarlyStopping: mid-epoch": {
            "callbacks": [stock.EarlyStopping("val_loss", min_delta=10, patience=4)],
            "val_check_interval": 2,
        },
        "StochasticWeightAveraging: BatchNorm epoch": {
            "callbacks": [stock.StochasticWeightAveraging(0.05, 1)],
            "max_epochs": 1,
        },
        "RichProgressBar": {"callbacks": [stock.RichProgressBar()], "enable_progress_bar": True},
        "TQDMProgressBar": {"callbacks": [stock.TQDMProgressBar()], "enable_progress_bar": True},
        "accumulate_grad_batches": {"accumulate_grad_batches": 2},
        "check_val_every_n_epoch": {"check_val_every_n_epoch": 2},
        "devices": {"devices": 2},
        "gradient_clip_algorithm": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        "gradient_clip_val": {"gradient_clip_val": 0.1},
        "limit_train_batches": {"limit_train_batches": 0.8},
        "limit_val_batches": {"limit_val_batches": 1},
        "log_every_n_steps": {"log_every_n_steps": 2},
        "max_epochs": {"max_epochs": 2},
        "min_epochs": {"min_epochs": 3, "max_epochs": 4},
        "min_steps": {"min_steps": 9},
        "model: dataloader_iter": {"model": IteratorStepModel},
        "model: dataloader_iter, accumulation": {
            "model": IteratorStepModel,
            "accumulate_grad_batches": 2,
        },
        "model: large buffer": {"model": LargeBufferModel},
        "num_sanity_val_steps": {"num_sanity_val_steps": -1},
        "overfit_batches": {"overfit_batches": 4},
        "plugins": {"plugins": [AsyncCheckpointIO()]},
        "precision: bf16-mixed": {"precision": "bf16-mixed"},
        "precision: 64-true": {"precision": "64-true"},
        "reload_dataloaders_every_n_epochs": {"reload_dataloaders_every_n_epochs": 2},
        "strategy: static_graph": {"strategy": DDPStrategy(static_graph=True), "devices": 3},
        "val_check_interval": {"val_check_interval": 0.5},
        "val_check_interval: across epochs": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    }


_EXCLUSION_REASONS = {
    "an ending, or part of every run of the matrix": "max_steps max_time callbacks logger",
    "a base class": "Callback Checkpoint ProgressBar",
    "tested in test_phases.py": "GradientAccumulationScheduler",
    "tested in test_clusters.py": "num_nodes",
    "needs a GPU": "accelerator sync_batchnorm benchmark deterministic",
    "disables the checkpoints": "barebones enable_checkpointing fast_dev_run",
    "not used by fit": "BasePredictionWriter inference_mode limit_predict_batches limit_test_batches",
    "has no effect on the DataModule's loaders": "use_distributed_sampler",
    "only reports": "ModelSummary RichModelSummary detect_anomaly enable_autolog_hparams "
    "enable_model_summary enable_progress_bar profiler",
    "only selects where checkpoints are stored": "default_root_dir model_registry",
}
EXCLUDED = {name for names in _EXCLUSION_REASONS.values() for name in names.split()}


class FeatureModel(L.LightningModule):
    """A language model with dropout, BatchNorm, a scheduler, and torchmetrics."""

    def __init__(self, vocab_size):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = torch.nn.Embedding(vocab_size, 8), torch.nn.Linear(8, vocab_size)
        self.backbone = torch.nn.Sequential(
            torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)
        )
        self.row_count, self.logged_mean = SumMetric(), MeanMetric()
        self.lr = 0.02

    def compute_loss(self, batch):
        logits = self.out(self.backbone(self.embed(batch["text"]["input_ids"].flatten())))
        return torch.nn.functional.cross_entropy(logits, batch["text"]["labels"].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.row_count.update(len(batch["index"]))
        self.logged_mean.update(loss)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log("torchmetric", self.logged_mean, on_step=False, on_epoch=True)
        return loss * batch["loss_weight"]

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss := self.compute_loss(batch))
        self.log("val_loss_per_batch", loss, on_step=True, on_epoch=False)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.embed.weight.data *= 0.99  # so that the weights show a lost or repeated call

    def on_train_epoch_start(self):
        self.row_count.reset()

    def on_train_epoch_end(self):
        self.log("row_count", self.row_count.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


class IteratorStepModel(FeatureModel):
    """Takes up to two batches in each call of a step."""

    def training_step(self, dataloader_iter):
        return sum(FeatureModel.training_step(self, *item[:2]) for item in islice(dataloader_iter, 2))

    def validation_step(self, dataloader_iter):
        for batch, batch_idx, _ in islice(dataloader_iter, 2):
            super().validation_step(batch, batch_idx)


class LargeBufferModel(FeatureModel):
    """Changes a buffer of 2 MiB in the forward pass, as a memory bank or a codebook does."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.register_buffer("memory_bank", torch.zeros(2**19))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.memory_bank.data.add_(loss.detach())
        return loss
