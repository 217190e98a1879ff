"""The state that a checkpoint stores under the key ``lit_seq``, its compatibility check and migrations."""

from lit_seq.checkpoint.compatibility import (
    ResumeChanges,
    check_compatibility,
    check_ranks_agree,
    describe_settings,
    find_differences,
    format_differences,
    parse_allowed_changes,
)
from lit_seq.checkpoint.data_state import CHECKPOINT_KEY, Checkpoint, DataState, load_checkpoint
from lit_seq.checkpoint.progress import FitInterval, FitProgress, Stage

__all__ = [
    "CHECKPOINT_KEY",
    "Checkpoint",
    "DataState",
    "FitInterval",
    "FitProgress",
    "ResumeChanges",
    "Stage",
    "check_compatibility",
    "check_ranks_agree",
    "describe_settings",
    "find_differences",
    "format_differences",
    "load_checkpoint",
    "parse_allowed_changes",
]
