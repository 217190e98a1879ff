"""Run a command as a Hydra app, with overrides and flags such as ``--multirun`` and ``--cfg``."""

import sys
import warnings
from importlib import import_module

import hydra
from omegaconf import DictConfig

from lit_seq.cli.config_validation import get_top_level_keys, validate_config
from lit_seq.cli.errors import exit_on_input_error
from lit_seq.cli.sweeps import log_sweep_job, split_arguments
from lit_seq.cli.user_modules import expand_model_override


def run_hydra_app(
    module_name: str, config_name: str, arguments: list[str], validated_paths: tuple[str, ...]
) -> None:
    """Compose and validate a config, and pass it to a module's ``run_command``.

    Args:
        module_name: The command's module. It is imported last, so that ``--help``, ``--cfg`` and composition
            errors do not import torch.
        config_name: The primary config in ``lit_seq.conf``.
        arguments: Hydra overrides and flags, in any order.
        validated_paths: The nodes of the config that are validated.
    """
    original_argv = sys.argv

    def run_job(config: DictConfig) -> None:
        sys.argv = original_argv  # Lightning launches the other ranks with it
        # Users cannot fix Lightning's use of deprecated APIs.
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        with exit_on_input_error():  # otherwise Hydra prints a traceback
            log_sweep_job()
            validate_config(config, config_name, validated_paths)
            import_module(module_name).run_command(config)

    # Hydra reads `sys.argv` and requires contiguous overrides, but Lightning appends its own after the flags.
    overrides, flags = split_arguments(arguments)
    has_model_group = "trust_checkpoint" not in get_top_level_keys(config_name)
    overrides = expand_model_override(overrides, has_model_group)
    sys.argv = [" ".join(["lit-seq", *original_argv[1:2]]), *overrides, *flags]
    try:
        hydra.main("pkg://lit_seq.conf", config_name, version_base="1.3")(run_job)()
    finally:
        sys.argv = original_argv
