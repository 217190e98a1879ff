"""``lit-seq replay``: show the batches and masks of one step of the run that has the same settings."""

from hydra.utils import instantiate
from omegaconf import DictConfig, open_dict

from lit_seq.checkpoint import load_checkpoint
from lit_seq.cli.data import create_datamodule
from lit_seq.cli.inspect import get_world_size, parse_output_paths, write_report
from lit_seq.cli.run_directory import RunDirectory
from lit_seq.core.escaping import escape_unprintable
from lit_seq.inspection import replay


def run_command(config: DictConfig) -> None:
    """Replay ``config.step``, with the parallel configuration of the checkpoint or of ``config.trainer``."""
    with open_dict(config):  # the remaining settings identify the run directory
        step, output = config.pop("step"), config.pop("output")
    run_directory = RunDirectory(config)
    config.run_dir = str(run_directory.path)
    data = create_datamodule(config)
    output_paths = parse_output_paths(output, data)
    if checkpoint_path := run_directory.find_checkpoint(instantiate(config.checkpoint).path):
        print(f"Replaying with {escape_unprintable(str(checkpoint_path))}")
        report = replay(data, step, checkpoint=load_checkpoint(checkpoint_path))
    else:
        world_size, accumulation = get_world_size(config.trainer), config.trainer.accumulate_grad_batches
        limit = config.trainer.get("limit_train_batches")
        report = replay(data, step, ranks=world_size, accumulation=accumulation, limit_train_batches=limit)
    write_report(report, output_paths)
