"""The ``lit-seq`` command. Subcommands are imported on use, so that ``--help`` does not import torch."""

import argparse
import sys
from importlib import import_module
from typing import NamedTuple

from lit_seq.cli.errors import exit_on_input_error
from lit_seq.cli.hydra_app import run_hydra_app

__all__ = ["main"]

_BUILD_PATHS = ("data.fields", "data.train", "data.val", "data.test", "data.predict")


class Command(NamedTuple):
    """A subcommand, implemented by ``run_command`` in the module of the same name.

    Attributes:
        summary: Its line in ``--help``.
        config_name: The primary config that is composed for it. If None, it receives the raw arguments.
        validated_paths: The nodes of the config to validate, which imports their classes.
    """

    summary: str
    config_name: str | None = "lit_seq"
    validated_paths: tuple[str, ...] = ("",)


COMMANDS = {
    "prepare": Command("build and cache the data, and print its counts", validated_paths=_BUILD_PATHS),
    "train": Command("train a model, or resume the run of the same command"),
    "validate": Command("print a checkpoint's metrics on the validation data", "evaluate"),
    "test": Command("print a checkpoint's metrics on the test data", "evaluate"),
    "predict": Command("write a checkpoint's prediction for each record of a file", "predict"),
    "export": Command("write a checkpoint's model as a directory that transformers loads", "export"),
    "inspect": Command("report on the data and batches of a run before training", "inspect"),
    "replay": Command("show the batches and masks of one step of a run, on every rank", "replay"),
    "cache": Command("list, verify or remove cached stores", None),
}


def main() -> None:
    """Run the subcommand in ``sys.argv``. Invalid input exits with a message and a nonzero status."""
    summaries = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="lit-seq",
        usage="%(prog)s COMMAND [ARGUMENT ...]",
        description=f"Preprocess sequence files and train on them.\n\ncommands:\n{summaries}",
        epilog="example:\n  lit-seq train data.train=corpus.txt data.val=0.05 trainer.devices=2\n\n"
        "`lit-seq COMMAND --help` shows a command's settings.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    with exit_on_input_error():
        if config_name := COMMANDS[name].config_name:
            run_hydra_app(f"{__name__}.{name}", config_name, sys.argv[2:], COMMANDS[name].validated_paths)
        else:
            import_module(f"{__name__}.{name}").run_command(sys.argv[2:])
