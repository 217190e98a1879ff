"""The Hydra config groups. An app adds them with ``hydra.searchpath: [pkg://lit_seq.conf]``."""

from lit_seq.cli.config import collect_arguments, resolve
from lit_seq.cli.resolvers import register_resolvers

__all__ = ["collect_arguments", "resolve"]

register_resolvers()  # Hydra imports this package to read the groups, some of which use `lit_seq.calc`
