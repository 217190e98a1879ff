"""A Lightning DataModule for sequence data: the same run on any hardware and after any crash."""

from typing import TYPE_CHECKING, Any

from lit_seq.core.hydra_patch import allow_lazy_help_strings
from lit_seq.core.lazy_imports import import_export

if TYPE_CHECKING:
    from lit_seq.batching import Buckets, Mixture, Packing, Phase, Windows
    from lit_seq.datamodule import SequenceDataModule
    from lit_seq.encoder import Encoder
    from lit_seq.fields import (
        Chars,
        Chat,
        Frames,
        Ids,
        Label,
        Numbers,
        Passthrough,
        Preference,
        Tags,
        Text,
        TextList,
    )
    from lit_seq.vocab import Vocabulary, VocabularyBuilder

__all__ = [
    "Buckets",
    "Chars",
    "Chat",
    "Encoder",
    "Frames",
    "Ids",
    "Label",
    "Mixture",
    "Numbers",
    "Packing",
    "Passthrough",
    "Phase",
    "Preference",
    "SequenceDataModule",
    "Tags",
    "Text",
    "TextList",
    "Vocabulary",
    "VocabularyBuilder",
    "Windows",
]

allow_lazy_help_strings()


def __getattr__(name: str) -> Any:
    # On first use, so that `lit-seq --help` waits for no torch, and `lit_seq.ops` for no Lightning.
    return import_export(__name__, ("vocab", "fields", "batching", "encoder", "datamodule"), name)


def __dir__() -> list[str]:
    return __all__
