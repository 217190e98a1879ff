"""Let ``hydra.main`` parse a command line on Python 3.14."""

import argparse
import sys


def allow_lazy_help_strings() -> None:
    """Make argparse convert a ``help`` object to a string, as Python 3.15 does.

    Hydra 1.3 passes such an object, and Python 3.14 alone rejects it with "badly formed help string". Every
    Hydra app then fails before it reads its config, so this runs when ``lit_seq`` is imported.
    """
    if sys.version_info[:2] == (3, 14):
        argparse.HelpFormatter._get_help_string = lambda self, action: str(action.help)  # type: ignore[method-assign]
