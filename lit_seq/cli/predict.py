"""``lit-seq predict``: write one output line for each input record, using only a checkpoint."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from lightning import LightningModule
from lightning.pytorch.utilities import rank_zero_info
from omegaconf import DictConfig

from lit_seq.batching import Buckets
from lit_seq.callbacks import PredictionWriter
from lit_seq.cli.config import instantiate_value
from lit_seq.cli.data import check_output_path
from lit_seq.cli.saved_run import SavedRun
from lit_seq.cli.trainer import create_trainer
from lit_seq.models import Predictor, ReferenceModel

_REFERENCE_MAX_NEW_TOKENS = 64


def run_command(config: DictConfig) -> None:
    """Write the predictions of ``config.checkpoint`` for ``config.input`` to ``config.output``.

    Raises:
        FileNotFoundError: The checkpoint or the input does not exist.
        ValueError: The checkpoint's model is unknown, or the output would overwrite an input.
    """
    run, output_path = SavedRun(config), Path(str(config.output))
    options = {} if config.max_new_tokens is None else {"max_new_tokens": config.max_new_tokens}
    model: LightningModule = run.create_model(**options)
    data = run.create_datamodule(
        predict=instantiate_value(config.input),
        batching=Buckets(config.max_tokens),
        cache_dir=config.cache_dir,
    )
    check_output_path(output_path, data, run.path)
    checkpoint_path: str | None = str(run.path)
    if type(model) is ReferenceModel:
        model.load_state_dict(run.checkpoint["state_dict"])
        max_new_tokens = options.get("max_new_tokens", _REFERENCE_MAX_NEW_TOKENS)
        model, checkpoint_path = Predictor(model, data.pipeline.encoders, max_new_tokens), None
    writer = PredictionWriter(output_path, config.per_token, getattr(model, "join_segments", None))
    with redirect_stdout(sys.stderr):  # `output` may be /dev/stdout, which must not get the progress bar
        trainer = create_trainer(config.trainer, [writer])
        data.prepare_data()  # report an invalid file once, before the other ranks start
        trainer.predict(
            model, datamodule=data, return_predictions=False, ckpt_path=checkpoint_path, weights_only=True
        )
    rank_zero_info(f"Wrote {output_path}")
