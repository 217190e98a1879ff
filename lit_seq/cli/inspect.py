"""``lit-seq inspect``: report on the data and batches of a run, without a model or an accelerator."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf

from lit_seq.cli.data import check_output_path, create_datamodule
from lit_seq.core.escaping import escape_unprintable
from lit_seq.core.validation import check_integer
from lit_seq.datamodule import SequenceDataModule
from lit_seq.inspection import Report, inspect
from lit_seq.inspection.report import get_output_format


def run_command(config: DictConfig) -> None:
    """Inspect ``config.data`` with the world size and gradient accumulation of ``config.trainer``."""
    data = create_datamodule(config)
    output_paths = parse_output_paths(config.output, data)
    world_size, accumulation = get_world_size(config.trainer), config.trainer.accumulate_grad_batches
    report = inspect(
        data, ranks=world_size, accumulation=accumulation, examples=config.examples, **_get_run_limits(config)
    )
    write_report(report, output_paths)


def _get_run_limits(config: DictConfig) -> dict[str, int]:
    """Return the arguments of `inspect` for the limits that ``config`` sets."""
    limits = {name: config.trainer.get(name) for name in ("max_steps", "max_epochs")}
    if budget := OmegaConf.select(config, "callbacks.token_budget"):
        limits["max_tokens"] = instantiate(budget).max_tokens
    return {name: limit for name, limit in limits.items() if limit not in (None, -1, 0)}


def get_world_size(trainer_config: DictConfig) -> int:
    """Return a Trainer's world size without creating it, because its devices may be on another machine.

    Raises:
        ValueError: ``devices`` or ``num_nodes`` is not a positive count.
    """
    devices = trainer_config.devices
    if devices in ("auto", -1, "-1"):
        devices = 1 if trainer_config.accelerator == "cpu" else torch.cuda.device_count() or 1
    elif isinstance(devices, str) and devices.replace(",", "").isdigit():
        devices = devices.strip(",").split(",") if "," in devices else int(devices)
    device_count = len(devices) if isinstance(devices, list | ListConfig) else devices
    check_integer("trainer.devices", device_count, 1)
    check_integer("trainer.num_nodes", trainer_config.num_nodes, 1)
    return int(device_count * trainer_config.num_nodes)


def parse_output_paths(output: object, data: SequenceDataModule) -> list[Path]:
    """Return the paths to save a report to. Call this first, so that it fails before the report is computed.

    Args:
        output: The ``output`` setting: None, a path or a list of paths.
        data: The DataModule, whose files must not be overwritten.

    Raises:
        ValueError: A path has an unsupported extension, or is a directory or an input file.
        ImportError: ``output`` is None and rich is not installed.
    """
    if output is None:
        import_module("lit_seq.inspection.terminal")
        return []
    paths = [Path(str(name)) for name in (output if isinstance(output, ListConfig) else [output])]
    for path in paths:
        get_output_format(path)
        check_output_path(path, data)
    return paths


def write_report(report: Report, output_paths: list[Path]) -> None:
    """Save ``report`` to each of ``output_paths``, and print it if rich is installed."""
    for path in output_paths:
        report.save(path)
    if find_spec("rich"):
        report.print()
    for path in output_paths:
        print(f"Wrote {escape_unprintable(str(path))}")
