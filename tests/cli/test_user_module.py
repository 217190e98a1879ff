"""Every command takes a LightningModule from the working directory."""

import sys
from pathlib import Path

import pytest
import torch
from tiny_models import save_tiny_model
from transformers import AutoModelForSequenceClassification

QUIET = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
MODULE_SOURCE = """
import lightning as L
import torch
from transformers import AutoModelForSequenceClassification


class Classifier(L.LightningModule):
    def __init__(self, name, learning_rate=0.0):
        super().__init__()
        self.name, self.learning_rate, self.model = name, learning_rate, None

    def setup(self, stage):
        if self.model is None:
            class_count = len(self.trainer.datamodule.vocab("label"))
            self.model = AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=class_count)

    def training_step(self, batch):
        return self.model(**batch["text"], labels=batch["label"]).loss * batch["loss_weight"]

    def test_step(self, batch):
        self.log("accuracy", (self.model(**batch["text"]).logits.argmax(1) == batch["label"]).float().mean())

    def predict_step(self, batch):
        return self.trainer.datamodule.decode(self.model(**batch["text"]).logits.argmax(1), "label")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)
"""


@pytest.fixture
def train_arguments(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("user_classifier.py").write_text(MODULE_SOURCE)
    Path("table.csv").write_text("text,label\n" + "w1,low\nw9,high\nw5,middle\n" * 4)
    name = save_tiny_model("bert", "pretrained")
    model = ["model=user_classifier.Classifier", f"+model.name={name}", "+model.learning_rate=0.01"]
    data = ["data=classification", "augment=[]", "data.train=table.csv", f"data.fields.text.tokenizer={name}"]
    yield ["train", *model, *data, "run_dir=run", "trainer.max_steps=20", *QUIET]
    sys.modules.pop("user_classifier", None)


def test_module_trains_tests_predicts_and_exports(run_cli, get_cli_error, train_arguments):
    import_path = list(sys.path)
    run_cli(*train_arguments)
    sys.path[:] = import_path
    del sys.modules["user_classifier"]

    assert "accuracy 1.0000" in run_cli("test", "checkpoint=run", "data.test=table.csv", *QUIET)
    assert "must define `validation_step`" in get_cli_error(
        "validate", "checkpoint=run", "data.val=table.csv"
    )
    Path("input.txt").write_text("w5\n\nw9\n")
    run_cli("predict", "checkpoint=run", "input=input.txt", *QUIET)
    assert Path("predictions.txt").read_text() == "middle\n\nhigh\n"
    run_cli("export", "checkpoint=run", "output_dir=exported")
    exported = AutoModelForSequenceClassification.from_pretrained("exported")
    assert exported.config.id2label == {0: "high", 1: "low", 2: "middle"}
    assert torch.equal(exported.classifier.bias, load_checkpoint()["state_dict"]["model.classifier.bias"])

    # As in a checkpoint that the user's own script has saved.
    torch.save(
        {key: value for key, value in load_checkpoint().items() if key != "lit_seq_config"}, "own.ckpt"
    )
    arguments = ["test", "checkpoint=own.ckpt", "data.test=table.csv", *QUIET]
    assert "Pass model=module.Class" in get_cli_error(*arguments)
    assert "accuracy 1.0000" in run_cli(
        *arguments, "model=user_classifier.Classifier", "+model.name=pretrained"
    )


def test_function_in_saved_settings_runs_only_with_consent(run_cli, get_cli_error, train_arguments):
    arguments = [each for each in train_arguments if not each.startswith("+model.name")]
    run_cli(*arguments, "+model.name={_target_: builtins.str, _args_: [pretrained]}", "trainer.max_steps=1")
    export = ["export", "checkpoint=run", "output_dir=exported"]
    assert 'would evaluate "builtins.str"' in get_cli_error(*export)
    assert "Wrote exported" in run_cli(*export, "trust_checkpoint=true")


def load_checkpoint():
    return torch.load("run/checkpoints/last.ckpt")
