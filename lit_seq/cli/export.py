"""``lit-seq export``: write a checkpoint's model as a directory that ``transformers`` loads."""

from lightning import Trainer
from omegaconf import DictConfig

from lit_seq.cli.saved_run import SavedRun
from lit_seq.core.escaping import escape_unprintable
from lit_seq.core.validation import check_local_path
from lit_seq.models import export_model


def run_command(config: DictConfig) -> None:
    """Export ``config.checkpoint`` to ``config.output_dir``."""
    check_local_path("output_dir", config.output_dir)
    run = SavedRun(config)
    model, data = run.create_model(), run.create_datamodule()
    # Lightning's order of hooks, because a model may create its layers in them.
    model.trainer = Trainer(accelerator="cpu", logger=False)
    model.trainer.datamodule = data  # type: ignore[attr-defined]
    model.setup("predict")
    model.configure_model()
    checkpoint = dict(run.checkpoint)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
    export_model(model, data.pipeline.encoders, str(config.output_dir))
    print(f"Wrote {escape_unprintable(str(config.output_dir))}")
