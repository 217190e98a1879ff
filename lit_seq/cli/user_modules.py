"""Let a command name the user's own classes and functions, also in the working directory."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

_CLASS_OVERRIDE = re.compile(r"model=((?:(?:[A-Za-z_]\w*\.)+[A-Z]\w*,?)+)")


def make_importable(target: str) -> None:
    """Add the working directory to the import path, if no installed package provides the dotted ``target``.

    It is not added always, because a directory such as ``wandb/`` would make that library appear installed.
    """
    package = target.partition(".")[0]
    if package.isidentifier() and package not in sys.modules and find_spec(package) is None:
        sys.path.append(str(Path.cwd()))


def expand_model_override(overrides: list[str], has_model_group: bool) -> list[str]:
    """Replace ``model=module.Class`` in ``overrides`` with the Hydra overrides that select the class.

    >>> expand_model_override(["model=tagger.Tagger", "seed=1"], True)
    ['model=custom', '++model._target_=tagger.Tagger', 'seed=1']
    """
    expanded = []
    for override in overrides:
        if match := _CLASS_OVERRIDE.fullmatch(override):
            expanded += [*["model=custom"] * has_model_group, f"++model._target_={match[1]}"]
        else:
            expanded.append(override)
    return expanded
