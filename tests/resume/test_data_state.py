"""A checkpoint stores its data state: changed data raises and is named, and moved data is accepted."""

import shutil

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from resume.runs import (
    EXAMPLE_COUNT,
    QUIET_OPTIONS,
    Model,
    RunConfig,
    assert_tensors_close,
    create_datamodule,
    write_corpus,
)
from torch import nn

from lit_seq import Buckets, Mixture, SequenceDataModule, Text
from lit_seq.augment import CausalLM, MaskTokens


def fit_four_steps(run):
    trainer, model, data = run.replace(trainer={"max_steps": 4}).create_components(
        run.create_checkpoint_callback()
    )
    trainer.fit(model, datamodule=data)
    return model, data


def resume_run(run, vocab_size=None, path=None):
    trainer, model, data = run.create_components()
    model = Model(vocab_size) if vocab_size else model
    trainer.fit(model, datamodule=data, ckpt_path=path or run.last_checkpoint)
    return model, data


def fit_uninterrupted(run):
    trainer, model, data = run.create_components()
    trainer.fit(model, datamodule=data)
    return model


@pytest.fixture
def run(tmp_path):
    return RunConfig(tmp_path / "original", trainer={"max_epochs": 1})


@pytest.mark.parametrize(
    ("name", "change", "detail"),
    [
        ("seed", {"seed": 4}, "3 in the checkpoint, 4 now"),
        ("batching", {"batching": Buckets(64)}, "max_tokens: 48 in the checkpoint, 64 now"),
        ("augment", {"augment": [MaskTokens(ratio=0.5)]}, "ratio: 0.3 in the checkpoint, 0.5 now"),
        ("fields", {"fields": {"text": Text(max_size=9)}}, "max_size: None in the checkpoint, 9 now"),
    ],
)
def test_changed_setting_raises_with_its_name(run, name, change, detail):
    fit_four_steps(run)
    with pytest.raises(ValueError, match=rf"(?s){name}.*{detail}.*allow_changes=\['{name}'\]"):
        resume_run(run.replace(data=change))


@pytest.mark.parametrize(
    "edit", [lambda text: text.replace("w1 ", "w2 ", 1), lambda text: text + "new words\n"]
)
def test_edited_corpus_raises(run, edit):
    fit_four_steps(run)
    path = run.directory / "train.txt"
    path.write_text(edit(path.read_text()))
    with pytest.raises(ValueError, match=r"(?s)train.*content.*allow_changes=\['train'\]"):
        resume_run(run)


def test_reordered_vocabulary_raises(run, tmp_path):
    words, path = (
        ["[PAD]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(30))],
        tmp_path / "vocab.txt",
    )
    path.write_text("\n".join(words))
    fit_four_steps(run.replace(data={"fields": {"text": Text(vocab=path)}}))
    path.write_text("\n".join(words[:3] + words[:2:-1]))
    with pytest.raises(ValueError, match=r"(?s)fields.text.vocab.*allow_changes=\['fields'\]"):
        resume_run(run.replace(data={"fields": {"text": Text(vocab=path)}}))


def test_changed_mixture_weights_raise(run, tmp_path):
    corpora = {name: write_corpus(tmp_path / f"{name}.txt", 20, name) for name in "ab"}
    fit_four_steps(run.replace(data={"train": Mixture(corpora, [1, 1])}))
    with pytest.raises(ValueError, match=r"(?s)weights.*allow_changes=\['train'\]"):
        resume_run(run.replace(data={"train": Mixture(corpora, [1, 2])}))


def test_resume_accepts_moved_files_and_deleted_cache(run, tmp_path):
    expected = fit_uninterrupted(run)
    fit_four_steps(run)
    shutil.rmtree(run.directory / "cache")
    moved = run.replace(directory=run.directory.rename(tmp_path / "moved"))
    renamed = (moved.directory / "train.txt").rename(tmp_path / "corpus.txt")
    assert_tensors_close(
        resume_run(moved.replace(data={"train": renamed}))[0].state_dict(), expected.state_dict()
    )


def test_trained_tokenizer_is_restored_and_not_retrained(run, monkeypatch):
    pytest.importorskip("tokenizers")
    run = run.replace(data={"fields": {"text": Text(tokenizer="bpe", max_size=280)}})
    expected = fit_uninterrupted(run)
    _, original_data = fit_four_steps(run)
    shutil.rmtree(run.directory / "cache")
    monkeypatch.delattr("lit_seq.fields.tokenization.pretrained.train_bpe")
    model, data = Model(len(original_data.vocab())), create_datamodule(run.directory, **run.data)
    L.Trainer(max_epochs=1, **QUIET_OPTIONS).fit(model, datamodule=data, ckpt_path=run.last_checkpoint)
    assert_tensors_close(model.state_dict(), expected.state_dict())


def test_renamed_subclass_resumes(run, monkeypatch):
    expected = fit_uninterrupted(run)
    fit_four_steps(run)
    monkeypatch.setattr("resume.runs.SequenceDataModule", type("Renamed", (SequenceDataModule,), {}))
    assert_tensors_close(resume_run(run)[0].state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match="seed"):
        resume_run(run.replace(data={"seed": 4}))


def test_allowed_train_change_continues_epoch_with_checkpoint_vocabulary(run):
    first_model, original_data = fit_four_steps(run)
    path = run.directory / "train.txt"
    path.write_text(path.read_text() + "new new new words\n" * 30)
    model, data = resume_run(
        run.replace(data={"allow_changes": ["train"]}), vocab_size=len(original_data.vocab("text"))
    )
    assert data.vocab("text").fingerprint == original_data.vocab("text").fingerprint
    batches = [event for event in model.events if event[0] == "batch"]
    assert batches[0][1:3] == [0, 4]
    batches += [event for event in first_model.events if event[0] == "batch"]
    assert sorted(index for event in batches for index in event[3]) == list(range(EXAMPLE_COUNT + 30))


class LateRestoreStrategy(SingleDeviceStrategy):
    """Like the sharded strategies, it loads the checkpoint after the dataloader is created."""

    restore_checkpoint_after_setup = True


def test_loader_created_before_checkpoint_load_is_discarded(run):
    _, original_data = fit_four_steps(run)
    (run.directory / "train.txt").write_text("w7 w7 w7 w7\n")
    options = {"max_steps": 5, "max_epochs": 2, "strategy": LateRestoreStrategy()}
    run = run.replace(trainer=options, data={"allow_changes": ["train", "augment"], "augment": [CausalLM()]})
    trainer, _, data = run.create_components()
    model = Model(len(original_data.vocab()))
    model.setup = lambda stage: trainer.estimated_stepping_batches
    trainer.fit(model, datamodule=data, ckpt_path=run.last_checkpoint)
    assert next(event[4] for event in model.events if event[0] == "batch") == [
        original_data.vocab().encode(["w7"] * 4)
    ]


def test_allowed_augment_change_keeps_position(run):
    first, _ = fit_four_steps(run)
    second, _ = resume_run(
        run.replace(data={"augment": [MaskTokens(ratio=0.5)], "allow_changes": ["augment"]})
    )
    indices = [index for event in first.events + second.events if event[0] == "batch" for index in event[3]]
    assert sorted(indices) == list(range(EXAMPLE_COUNT))


def test_change_not_in_allow_changes_raises(run):
    fit_four_steps(run)
    with pytest.raises(ValueError, match=r"allow_changes=\['train', 'seed'\]"):
        resume_run(run.replace(data={"seed": 4, "allow_changes": ["train"]}))
    with pytest.raises(ValueError, match=r"`allow_changes` must contain only train, .*'corpus'"):
        create_datamodule(run.directory, allow_changes=["corpus"])


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("train", ["none", "other"])
def test_new_test_data_is_encoded_with_checkpoint_vocabulary(run, tmp_path, train, weights_only):
    trainer, model, data = run.create_components(
        ModelCheckpoint(tmp_path, "best", save_weights_only=weights_only)
    )
    trainer.fit(model, datamodule=data)
    other = write_corpus(tmp_path / "other.txt", 9, seed=1)
    expected = trainer.test(model, datamodule=create_datamodule(run.directory, test=other), verbose=False)

    fresh = create_datamodule(tmp_path, train=other if train == "other" else None, val=None, test=other)
    untrained = Model(len(data.vocab("text")))
    assert (
        L.Trainer(**QUIET_OPTIONS).test(
            untrained, datamodule=fresh, ckpt_path=tmp_path / "best.ckpt", verbose=False
        )
        == expected
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda checkpoint: checkpoint.pop("lit_seq"), "must contain the position.*load_from_checkpoint"),
        (lambda checkpoint: checkpoint["lit_seq"].update(version=99), "version 99"),
    ],
)
def test_missing_or_newer_data_state_raises(run, corrupt, message):
    fit_four_steps(run)
    checkpoint = torch.load(run.last_checkpoint, weights_only=True)
    corrupt(checkpoint)
    torch.save(checkpoint, run.last_checkpoint)
    with pytest.raises(ValueError, match=message):
        resume_run(run)


def test_from_checkpoint_restores_fields_seed_and_batching(run, tmp_path):
    (tokens := tmp_path / "tokens.txt").write_text("[PAD]\n[UNK]\n[MASK]\nw2\nw1\n")
    run = run.replace(data={"fields": {"text": Text(vocab=tokens, lowercase=True, max_length=12)}})
    _, original_data = fit_four_steps(run)
    tokens.unlink()
    data = SequenceDataModule.from_checkpoint(run.last_checkpoint, predict=[{"text": "W1 w2"}])
    assert (data.seed, data.batching, data.fields["text"].max_length) == (3, original_data.batching, 12)
    ids = next(iter(data.predict_dataloader()))["text"]["input_ids"]
    assert (ids.tolist(), data.decode(ids)) == ([[4, 3]], ["w1 w2"])

    resumed_data = SequenceDataModule.from_checkpoint(
        run.last_checkpoint, train=run.directory / "train.txt", augment=original_data.augment
    )
    L.Trainer(max_steps=5, **QUIET_OPTIONS).fit(
        Model(len(resumed_data.vocab())), datamodule=resumed_data, ckpt_path=run.last_checkpoint
    )


def test_evaluation_rejects_other_ids_and_accepts_other_max_length(run):
    model, _ = fit_four_steps(run)

    def get_max_val_width(field):
        data = create_datamodule(run.directory, fields={"text": field})
        L.Trainer(**QUIET_OPTIONS).validate(
            model, datamodule=data, ckpt_path=run.last_checkpoint, verbose=False
        )
        return max(batch["text"]["input_ids"].shape[1] for batch in data.val_dataloader())

    assert get_max_val_width(Text(max_length=5)) == 5
    with pytest.raises(ValueError, match=r"fields\.text\.lowercase: False in the checkpoint, True now"):
        get_max_val_width(Text(lowercase=True))


def test_checkpoint_lists_fit_intervals(run):
    fit_four_steps(run)
    trainer, model, data = run.replace(accumulate_grad_batches=2).create_components(
        run.create_checkpoint_callback()
    )
    trainer.fit(model, datamodule=data, ckpt_path=run.last_checkpoint)
    intervals = torch.load(run.last_checkpoint)["lit_seq"]["progress"]["fit_intervals"]
    assert [(interval["start_step"], interval["accumulate_grad_batches"]) for interval in intervals] == [
        (0, 1),
        (4, 2),
    ]


def test_checkpoint_contains_no_file_name(run):
    fit_four_steps(run)
    assert "train.txt" not in repr(torch.load(run.last_checkpoint)["lit_seq"])


class LayersInSetupModel(Model):
    """Creates its layers in `setup`, from the DataModule's vocabulary."""

    def __init__(self):
        super().__init__(1)

    def setup(self, stage):
        vocab_size = len(self.trainer.datamodule.vocab())
        self.embed, self.out, self.average = (
            nn.Embedding(vocab_size, 16),
            nn.Linear(16, vocab_size),
            torch.zeros(vocab_size),
        )


def test_setup_sees_checkpoint_vocabulary_without_train_split(run, tmp_path):
    model, data = fit_four_steps(run)
    expected = L.Trainer(**QUIET_OPTIONS).validate(model, datamodule=data, verbose=False)
    data = create_datamodule(run.directory, train=None)
    actual = L.Trainer(**QUIET_OPTIONS).validate(
        LayersInSetupModel(), datamodule=data, ckpt_path=run.last_checkpoint, verbose=False
    )
    assert actual == expected


def test_setup_sees_checkpoint_vocabulary_with_other_train_data(run):
    _, original_data = fit_four_steps(run)
    (run.directory / "train.txt").write_text("w1 and new words\n" * 9)
    trainer, _, data = run.replace(data={"allow_changes": ["train"]}).create_components()
    trainer.fit(model := LayersInSetupModel(), datamodule=data, ckpt_path=run.last_checkpoint)
    assert model.embed.num_embeddings == len(original_data.vocab())


def test_checkpoint_is_loaded_once_with_requested_weights_only(run, monkeypatch):
    fit_four_steps(run)
    trainer, model, data = run.create_components()
    load, calls = torch.load, []
    monkeypatch.setattr(
        torch, "load", lambda *arguments, **options: calls.append(options) or load(*arguments, **options)
    )
    trainer.fit(model, datamodule=data, ckpt_path=run.last_checkpoint, weights_only=False)
    assert [call["weights_only"] for call in calls] == [False]


class ExtendedStateDataModule(SequenceDataModule):
    note = None

    def state_dict(self):
        return super().state_dict() | {"note": self.note}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.note = state_dict["note"]


class ReplacedStateDataModule(SequenceDataModule):
    note = None

    def state_dict(self):
        return {"note": self.note}

    def load_state_dict(self, state_dict):
        self.note = state_dict["note"]


@pytest.mark.parametrize("subclass", [ExtendedStateDataModule, ReplacedStateDataModule])
def test_subclass_state_is_saved_alongside_data_state(run, monkeypatch, subclass):
    expected = fit_uninterrupted(run)
    monkeypatch.setattr("resume.runs.SequenceDataModule", subclass)
    with monkeypatch.context() as first_run:
        first_run.setattr(subclass, "note", "kept")
        fit_four_steps(run)
    model, data = resume_run(run)
    assert data.note == "kept"
    assert_tensors_close(model.state_dict(), expected.state_dict())
    L.Trainer(**QUIET_OPTIONS).validate(
        model, datamodule=create_datamodule(run.directory, train=None), ckpt_path=run.last_checkpoint
    )
    with pytest.raises(ValueError, match="seed"):
        resume_run(run.replace(data={"seed": 4}))


def test_overridden_setup_is_called_once(run, monkeypatch):
    stages = []
    subclass = type("CustomSetup", (SequenceDataModule,), {"setup": lambda self, stage: stages.append(stage)})
    monkeypatch.setattr("resume.runs.SequenceDataModule", subclass)
    fit_four_steps(run)
    assert stages == ["fit"]
