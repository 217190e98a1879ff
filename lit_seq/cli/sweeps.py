"""Identify, log and launch the jobs of a ``--multirun`` sweep."""

import re
import subprocess
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode

from lit_seq.core.urls import redact


def get_sweep_position() -> list[str]:
    """Return the current job's number followed by its swept overrides, or ``[]`` outside a sweep."""
    hydra = HydraConfig.get()
    if hydra.mode != RunMode.MULTIRUN:
        return []
    overrides = OverridesParser.create().parse_overrides(split_arguments(sys.argv[2:])[0])
    fixed_keys = {override.get_key_element() for override in overrides if not override.is_sweep_override()}
    swept = (override for override in hydra.overrides.task if override.partition("=")[0] not in fixed_keys)
    return [str(hydra.job.num), *swept]


def log_sweep_job() -> None:
    """In a sweep, print the current job's position, and redact credentials in Hydra's ``multirun.yaml``."""
    if position := get_sweep_position():
        print(redact(f"Job {' '.join(position)}"), flush=True)
        path = Path(HydraConfig.get().sweep.dir, "multirun.yaml")
        if path.exists():
            path.write_text(redact(path.read_text("utf-8")), "utf-8")


def run_job_in_subprocess(run_dir: str) -> None:
    """Run the current job of a sweep as a separate command, in ``run_dir``.

    Lightning launches a rank by repeating the command line. In a sweep, that rank would run every job
    regardless of the job's device count, and rank 0's process group would outlive the job that created it.

    Raises:
        ChildProcessError: The command fails.
    """
    hydra = HydraConfig.get()
    flags = [flag for flag in split_arguments(sys.argv[2:])[1] if flag not in ("-m", "--multirun")]
    overrides = [*hydra.overrides.task, *hydra.overrides.hydra, "hydra.mode=RUN", f"run_dir='{run_dir}'"]
    if status := subprocess.call([sys.executable, "-m", "lit_seq", sys.argv[1], *overrides, *flags]):
        raise ChildProcessError(f"Sweep job {hydra.job.num} in {run_dir} exited with status {status}.")


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split command-line ``arguments`` into Hydra overrides, and flags with their values.

    >>> split_arguments(["a=1", "--config-dir", "custom", "~b"])
    (['a=1', '~b'], ['--config-dir', 'custom'])
    """
    overrides = [argument for argument in arguments if re.match(r"~\w|[+\w][\w+./@]*=", argument)]
    return overrides, [argument for argument in arguments if argument not in overrides]
