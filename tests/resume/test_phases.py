"""Schedules and changes on resume under a Trainer."""

import pytest
from batching.phased_runs import write_corpora
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from resume.runs import Model, RunConfig, assert_tensors_close
from support import to_comparable

from lit_seq import Buckets, Mixture, Packing, Phase
from lit_seq.inspection import replay


class RecordingModel(Model):
    """Accepts packed batches too, and records every training batch by its optimizer step."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = {}

    def forward(self, text):
        return super().forward(text | {"attention_mask": text["input_ids"] >= 0})

    def on_train_batch_start(self, batch, batch_idx):
        assert batch["meta"]["step"] == self.global_step or self.trainer.ckpt_path
        self.batches.setdefault(self.global_step, []).append(to_comparable(batch))


@pytest.fixture
def run(tmp_path):
    """A run of three epochs, with a phase and a skip in the middle of an epoch, and a one-cycle schedule."""
    corpora = {name: path.resolve() for name, path in write_corpora({"a": 50, "b": 20}).items()}
    data = {
        "train": Mixture(corpora, [2, 1]),
        "val": corpora["b"],
        "phases": [
            Phase(start_step=4, weights={"a": 1, "b": 1}),
            Phase(start_tokens=450, batching=Packing(32, 64)),
            Phase(start_step=19, weights={"a": 1, "b": 0}, batching=Buckets(40)),
        ],
        "skip_steps": [range(6, 8)],
    }
    return RunConfig(tmp_path, schedule="one_cycle", trainer={"max_epochs": 3}, data=data)


def fit_run(run, *callbacks, ckpt_path=None):
    trainer, model, data = run.create_components(*callbacks, model=RecordingModel)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    return model


def save_every_step(run):
    return ModelCheckpoint(run.directory / "steps", "{step}", every_n_train_steps=1, save_top_k=-1)


def list_indices(model, epoch=0):
    return [index for event in model.events if event[:2] == ["batch", epoch] for index in event[3]]


FEATURES = {
    "default": ({}, list),
    "accumulation": ({"accumulate_grad_batches": 2, "val_check_interval": 0.5, "max_epochs": 4}, list),
    "scheduler": ({"max_epochs": 5}, lambda: [GradientAccumulationScheduler({1: 3, 2: 2})]),
    "limit": ({"limit_train_batches": 7, "accumulate_grad_batches": 2, "max_epochs": 6}, list),
    "fraction": ({"limit_train_batches": 0.6, "reload_dataloaders_every_n_epochs": 1, "max_epochs": 4}, list),
}


@pytest.mark.parametrize(
    ("feature", "stride"),
    [("default", 6), ("scheduler", 7), *(pytest.param(each, 2, marks=pytest.mark.slow) for each in FEATURES)],
)
def test_resume_from_any_step_equals_uninterrupted_run(run, feature, stride):
    options, create_callbacks = FEATURES[feature]
    run = run.replace(trainer=run.trainer | options)
    expected = fit_run(run, save_every_step(run), *create_callbacks())
    assert expected.trainer.lr_scheduler_configs[0].scheduler.total_steps == expected.global_step > 20
    for step in range(stride // 2 + 1, expected.global_step, stride):
        resumed = fit_run(run, *create_callbacks(), ckpt_path=run.directory / f"steps/step={step}.ckpt")
        assert resumed.batches == {each: expected.batches[each] for each in range(step, expected.global_step)}
        assert resumed.events == expected.events[-len(resumed.events) :]
        assert resumed.trainer.estimated_stepping_batches == expected.global_step
        assert_tensors_close(resumed.state_dict(), expected.state_dict())


def test_accumulation_scheduler_loses_no_example(tmp_path):
    run = RunConfig(tmp_path, schedule="one_cycle", trainer={"max_epochs": 3})
    model = fit_run(run, GradientAccumulationScheduler({1: 4, 2: 3}))
    for epoch, accumulation in enumerate([1, 4, 3]):
        assert sorted(list_indices(model, epoch)) == list(range(60))
        steps = [batches for batches in model.batches.values() if batches[0]["meta"]["epoch"] == epoch]
        assert {len(batches) for batches in steps} == {accumulation}
        for batches in steps:
            assert sum(batch["loss_weight"][1] for batch in batches) == pytest.approx(accumulation)
    assert model.trainer.lr_scheduler_configs[0].scheduler.total_steps == model.global_step


@pytest.mark.parametrize("skipped", [range(5, 8), range(5, 45)])
def test_skip_added_on_resume_omits_data_and_consumes_no_step(tmp_path, skipped):
    run = RunConfig(tmp_path, trainer={"max_steps": 55})
    expected = fit_run(run, save_every_step(run))
    run = run.replace(trainer={"max_steps": 9}, data={"skip_steps": [skipped]})
    resumed = fit_run(run, ckpt_path=tmp_path / "steps/step=3.ckpt")
    assert {step: batches[0]["text"] for step, batches in resumed.batches.items()} == {
        step: expected.batches[step + len(skipped) * (step >= 5)][0]["text"] for step in range(3, 9)
    }
    with pytest.raises(ValueError, match=r"skip_steps: \[\] in the checkpoint, \[\[5, \d+\]\] now"):
        fit_run(run, ckpt_path=tmp_path / "steps/step=6.ckpt")  # too late to have an effect


def test_change_on_resume_continues_the_epoch_and_is_replayed(tmp_path):
    run, models = RunConfig(tmp_path), []
    for index, (max_steps, max_tokens) in enumerate([(3, 48), (5, 96), (6, 96), (-1, 30)]):
        data = {"batching": Buckets(max_tokens), "allow_changes": ["batching"]}
        run = run.replace(trainer={"max_steps": max_steps, "max_epochs": 1}, data=data)
        models.append(fit_run(run, ckpt_path=f"{index - 1}.ckpt" if index else None))
        models[-1].trainer.save_checkpoint(f"{index}.ckpt")
    assert sorted(index for model in models for index in list_indices(model)) == list(range(60))
    assert sum(event[0] == "epoch_start" for model in models for event in model.events) == 1
    assert models[-1].trainer.estimated_stepping_batches == models[-1].global_step
    for model in models:
        for step, (batch,) in model.batches.items():
            (replayed,) = replay(run.create_components()[2], step, checkpoint="3.ckpt").batches
            assert to_comparable(replayed.tensors()["text"]) == batch["text"]


def test_save_before_the_first_step_of_a_change_keeps_the_position(tmp_path):
    first = fit_run(RunConfig(tmp_path, trainer={"max_steps": 5}))
    first.trainer.save_checkpoint("first.ckpt")
    data = {"batching": Buckets(96), "allow_changes": ["batching"]}
    run = RunConfig(tmp_path, trainer={"max_epochs": 1}, data=data)
    trainer, model, datamodule = run.create_components()
    trainer.fit_loop.run = lambda: trainer.save_checkpoint("early.ckpt")  # as an exception at startup does
    trainer.fit(model, datamodule=datamodule, ckpt_path="first.ckpt", weights_only=True)
    resumed = fit_run(run, ckpt_path="early.ckpt")
    assert sorted(list_indices(first) + list_indices(resumed)) == list(range(60))


def test_replay_works_in_every_phase(run):
    model = fit_run(run.replace(accumulate_grad_batches=2, trainer={"max_steps": 22}))
    model.trainer.save_checkpoint("last.ckpt")
    assert {batches[0]["meta"]["phase"] for batches in model.batches.values()} == {0, 1, 2, 3}
    data = run.create_components()[2]
    for step in range(0, 22, 3):
        for source in ({"checkpoint": "last.ckpt"}, {"accumulation": 2}):
            replayed = [
                to_comparable(each.tensors()["text"]) for each in replay(data, step, **source).batches
            ]
            assert replayed == [batch["text"] for batch in model.batches[step]]


def test_second_fit_continues_the_schedule(run):
    run = run.replace(schedule=None, trainer={"max_steps": 22})
    expected = fit_run(run)
    trainer, model, data = run.create_components(model=RecordingModel)
    for trainer.fit_loop.epoch_loop.max_steps in (5, 11, 22):
        trainer.fit(model, datamodule=data)
    assert model.batches == expected.batches


def test_validation_keeps_the_datamodule_batching(run):
    packed = []
    callback = LambdaCallback(
        on_validation_batch_start=lambda _, __, batch, *___: packed.append("segment_ids" in batch["meta"])
    )
    fit_run(run, callback)
    assert set(packed) == {False}


@pytest.mark.parametrize(
    ("trainer", "data", "message"),
    [
        ({}, {"callbacks": {"resume": False}}, "keep `resume` enabled"),
        ({"overfit_batches": 2}, {}, "`overfit_batches` must be 0"),
    ],
)
def test_trainer_that_cannot_follow_a_schedule_raises(run, trainer, data, message):
    with pytest.raises(ValueError, match=message):
        fit_run(run.replace(trainer=run.trainer | trainer, data=run.data | data))


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4, 5])
def test_sigkill_at_phase_boundary_resumes_on_other_ranks(run, step):
    run = run.replace(optimizer="sgd", data=run.data | {"phases": run.data["phases"][::2]}, world_size=2)
    expected = run.replace(name="uninterrupted").run_to_completion()
    for name, changes, tolerance in (
        ("same", {}, 0),
        ("moved", {"world_size": 1, "accumulate_grad_batches": 2}, 1e-5),
    ):
        run.replace(name=name).run_until_killed("on_train_batch_start", step)
        assert_tensors_close(run.replace(name=name, **changes).run_to_completion(), expected, tolerance)


@pytest.mark.parametrize("limits", [{"max_epochs": 9}, {"max_epochs": -1, "max_steps": 500}])
def test_run_ends_when_every_corpus_reaches_max_passes(run, limits):
    mixture = Mixture(run.data["train"].corpora, [2, 1], max_passes=2)
    run = run.replace(trainer=limits, data={"train": mixture, "val": run.data["val"]})
    estimates = []
    record = LambdaCallback(
        on_train_start=lambda trainer, _: estimates.append(trainer.estimated_stepping_batches)
    )
    expected = fit_run(run, save_every_step(run), record)
    assert len(list_indices(expected, 0) + list_indices(expected, 1)) == 2 * 70
    step_count = expected.trainer.global_step
    assert estimates == [step_count] == [len(expected.batches)]
    for step in (step_count - 3, step_count):
        actual = fit_run(run, ckpt_path=run.directory / "steps" / f"step={step}.ckpt")
        assert actual.batches == {key: value for key, value in expected.batches.items() if key >= step}


def test_added_phase_whose_tokens_have_passed_raises(run):
    data = {"train": run.data["train"], "val": run.data["val"]}
    run = RunConfig(run.directory, trainer={"max_epochs": 1}, data=data)
    fit_run(run).trainer.save_checkpoint(path := run.directory / "saved.ckpt")
    run = run.replace(trainer={"max_epochs": 2, "accumulate_grad_batches": 2})
    fit_run(run, ckpt_path=path).trainer.save_checkpoint(path)  # the total continues after an epoch's end
    run = run.replace(data=run.data | {"phases": [Phase(start_tokens=50, weights=[1, 1])]})
    with pytest.raises(ValueError, match="other data or settings:\n  phases"):
        fit_run(run, ckpt_path=path)
