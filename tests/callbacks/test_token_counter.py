"""The cumulative tokens and the token budget, against sums over the batches that the model received."""

import csv
import re
from collections import Counter

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from resume.processes import values_of
from resume.runs import (
    ManualOptimizationModel,
    Model,
    RunConfig,
    write_corpus,
)

from lit_seq import Mixture, Packing, Phase, Windows
from lit_seq.callbacks import DataMonitor, TokenBudget

CORPUS_SIZES = {"small": 13, "large": 40}


class CountingModel(Model):
    """Records the step, the corpus and the length of each segment, before any transform."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.segments = []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            meta, is_real = batch["meta"], batch["index"] >= 0
            rows = zip(
                meta["source"][is_real].tolist(), meta["lengths"]["text"][is_real].tolist(), strict=True
            )
            self.segments += [(self.global_step, *row) for row in rows]
        return batch

    def training_step(self, batch, batch_idx):
        return self.out.bias.square().sum() + 0 * sum(each.sum() for each in self.parameters())

    on_train_epoch_end = L.LightningModule.on_train_epoch_end


class ManualCountingModel(ManualOptimizationModel, CountingModel):
    pass


def create_run(directory, data=None, **trainer):
    corpora = {
        name: write_corpus(directory / f"{name}.txt", size, size) for name, size in CORPUS_SIZES.items()
    }
    data = {"train": Mixture(corpora, [1, 2], unit="tokens")} | (data or {})
    return RunConfig(directory, trainer={"limit_val_batches": 0} | trainer, data=data)


def fit_run(run, *callbacks, model=CountingModel):
    """Fit from the run's last checkpoint, and return the last report, the segments and the last step."""
    monitor = DataMonitor(every_n_steps=1)
    trainer, model, data = run.create_components(
        monitor, run.create_checkpoint_callback(), *callbacks, model=model
    )
    trainer.fit(
        model, datamodule=data, ckpt_path=run.last_checkpoint if run.last_checkpoint.exists() else None
    )
    return monitor.latest, model.segments, trainer.global_step


def compute_totals(segments):
    totals = Counter()
    for _, source, length in segments:
        name = list(CORPUS_SIZES)[source]
        totals.update({"data/tokens": length, f"data/tokens/{name}": length})
        totals[f"data/passes/{name}"] += 1 / CORPUS_SIZES[name]
    return dict(totals)


def select_totals(report):
    return {key: value for key, value in report.items() if re.match("data/(tokens|passes)(/|$)", key)}


def test_totals_continue_across_resumes_and_world_sizes(tmp_path):
    run, segments = create_run(tmp_path), []
    for world_size, accumulation, max_steps in [(1, 3, 3), (2, 2, 9), (1, 1, 12)]:
        changed = run.replace(
            world_size=world_size,
            accumulate_grad_batches=accumulation,
            trainer=run.trainer | {"max_steps": max_steps},
        )
        results = values_of(world_size, fit_run, changed) if world_size > 1 else [fit_run(changed)]
        segments += [segment for _, rank_segments, _ in results for segment in rank_segments]
        for report, _, _ in results:
            assert select_totals(report) == pytest.approx(compute_totals(segments))


class FailingModel(CountingModel):
    def on_after_backward(self):
        if self.global_step == 2 and self.trainer.fit_loop.epoch_loop.batch_idx % 2:
            raise RuntimeError("injected")


def test_step_that_raises_is_counted_once(tmp_path):
    run = create_run(tmp_path, max_steps=4).replace(accumulate_grad_batches=2)
    expected = select_totals(fit_run(run.replace(name="uninterrupted"))[0])
    callback = ModelCheckpoint(
        run.last_checkpoint.parent, save_last=True, save_top_k=0, save_on_exception=True
    )
    trainer, model, data = run.create_components(callback, model=FailingModel)
    with pytest.raises(RuntimeError, match="injected"):
        trainer.fit(model, datamodule=data)
    assert select_totals(fit_run(run)[0]) == expected


def test_single_corpus_logs_exact_tokens_and_passes(tmp_path):
    logger = CSVLogger(tmp_path)
    run = RunConfig(tmp_path, trainer={"max_epochs": 2, "logger": logger, "limit_val_batches": 0})
    fit_run(run, model=ManualCountingModel)
    with (tmp_path / logger.log_dir / "metrics.csv").open() as file:
        *_, last = (row for row in csv.DictReader(file) if row["data/tokens"])
    assert int(last["data/tokens"]) == 2 * len((tmp_path / "train.txt").read_text().split())
    assert float(last["data/passes"]) == pytest.approx(2)


def test_passes_follow_segments_of_each_phase(tmp_path):
    run = RunConfig(tmp_path, trainer={"max_epochs": 1, "limit_val_batches": 0})
    step_count = fit_run(run)[2]
    phases = [Phase(start_step=step_count, batching=Windows(4, 64))]
    report, _, _ = fit_run(
        run.replace(name="phases", trainer=run.trainer | {"max_epochs": 2}, data={"phases": phases})
    )
    assert report["data/passes"] == pytest.approx(2)


class EstimatingModel(CountingModel):
    def configure_optimizers(self):
        self.segments.append((-1, self.trainer.estimated_stepping_batches, 0))
        return super().configure_optimizers()


SCHEDULE = {
    "phases": [Phase(start_step=5, weights=[1, 0], batching=Packing(16, 32))],
    "skip_steps": [range(2, 4)],
}


@pytest.mark.parametrize("data", [{}, SCHEDULE], ids=["plain", "schedule"])
@pytest.mark.filterwarnings("error:.*max_epochs")
def test_budget_stops_at_first_step_that_reaches_it_as_estimated(tmp_path, data):
    run, segments = create_run(tmp_path, data), []
    for budget, accumulation in [(500, 2), (500, 2), (1400, 3)]:
        changed = run.replace(accumulate_grad_batches=accumulation)
        _, ((_, estimate, _), *new_segments), step_count = fit_run(
            changed, TokenBudget(budget), model=EstimatingModel
        )
        segments += new_segments
        assert sum(length for step, _, length in segments if step < step_count - 1) < budget
        assert sum(length for _, _, length in segments) >= budget
        assert estimate == step_count


@pytest.mark.parametrize("limits", [{"max_steps": 3}, {"max_epochs": 1, "limit_train_batches": 3}])
def test_earlier_limit_of_trainer_precedes_budget(tmp_path, limits):
    _, segments, step_count = fit_run(
        create_run(tmp_path, **limits), TokenBudget(1e15), model=EstimatingModel
    )
    assert step_count == segments[0][1] == 3


def test_run_extended_with_larger_budget_equals_uninterrupted_run(tmp_path):
    def fit_with_budgets(*budgets):
        trainer, model, data = RunConfig(tmp_path, trainer={}).create_components(callback := TokenBudget(1))
        for callback.max_tokens in budgets:
            trainer.fit(model, datamodule=data)
        assert trainer.max_steps == -1
        return model

    extended, expected = fit_with_budgets(200, 700), fit_with_budgets(700)
    assert [event[:3] for event in extended.events] == [event[:3] for event in expected.events]


@pytest.mark.parametrize("max_tokens", [0, 1.5, "1e9", float("inf")])
def test_invalid_budget_raises(max_tokens):
    with pytest.raises(ValueError, match="`max_tokens` must be an integer of at least 1"):
        TokenBudget(max_tokens)


def test_budget_without_counter_raises(tmp_path):
    with pytest.raises(ValueError, match="`TokenBudget` needs a `TokenCounter`"):
        fit_run(create_run(tmp_path, {"callbacks": {"tokens": False}}, max_steps=2), TokenBudget(9))


@pytest.mark.parametrize("bar_type", [TQDMProgressBar, RichProgressBar])
def test_progress_bar_shows_steps_and_tokens_of_run(tmp_path, capsys, monkeypatch, bar_type):
    monkeypatch.setenv("COLUMNS", "160")

    def get_last_line(callbacks=(), **limits):
        run = create_run(tmp_path, enable_progress_bar=True, **limits).replace(accumulate_grad_batches=2)
        report, _, step_count = fit_run(run, bar_type(), *callbacks)
        line = re.split("[\r\n]", capsys.readouterr().out.strip())[-1]
        assert re.search(rf"tokens(=|: ){report['data/tokens'] / 1000:.2f}k", line)
        return line, step_count

    assert re.match(r"Step\b.* 20/20 ", get_last_line(max_steps=20)[0])
    assert re.match(r"Step\b.* 25/25 ", get_last_line(max_steps=25)[0])
    line, step_count = get_last_line([TokenBudget(2500)])
    assert re.match(rf"Step\b.* {step_count}/{step_count} ", line)
    assert get_last_line(max_epochs=8)[0].startswith("Epoch 7")
