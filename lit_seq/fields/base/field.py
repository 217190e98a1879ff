"""The settings of a field, and their stored form."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import pyarrow as pa

from lit_seq.core.config import ConfigBase
from lit_seq.fields.base.encoder import FieldEncoder, FittedState
from lit_seq.fields.base.fitting import FitInputs
from lit_seq.fields.serialization import get_type_name, is_built_in, to_json
from lit_seq.vocab import Vocabulary

type HashFiles = Callable[[Sequence[Path]], list[str]]


@dataclass(frozen=True, kw_only=True)
class Field(ConfigBase, ABC):
    """The settings of a field with one value for each example, and the base of all other fields.

    A subclass is a frozen, keyword-only dataclass of JSON values that implements `create_encoder`.

    Attributes:
        column: The column to read. The default is the field's name.
    """

    column: Any = None

    version: ClassVar[int] = 0
    """Increment it when a subclass encodes differently, which invalidates its caches and checkpoints."""
    type_name: ClassVar[str | None] = None
    """The stored name of a subclass, if not its module and qualified name. It is not inherited."""
    has_length: ClassVar[bool] = False
    """Whether examples are sequences with their own positions, which count towards ``max_tokens``."""
    can_share_vocab: ClassVar[bool] = False
    is_raw_text: ClassVar[bool] = False
    """Whether the field tokenizes text. Of exactly two such fields, the second is a translation's target."""
    loader_settings: ClassVar[tuple[str, ...]] = ()
    """Settings that only the loader applies. The encoder copies them, and a change rebuilds nothing."""
    fit_settings: ClassVar[tuple[str, ...]] = ()
    """Settings that affect the values only through the vocabulary and the fitted state."""
    object_settings: ClassVar[tuple[str, ...]] = ()
    """Settings that may be objects. Only the type is stored, so `get_encoding_config` must hash them."""

    def __post_init__(self) -> None:
        self._check_column()

    @property
    def aligned_to(self) -> str | None:
        """The name of the field whose positions this one shares."""
        return None

    @property
    def supports_alignment(self) -> bool:
        """Whether another field can share this one's positions."""
        return self.has_length

    @property
    def is_text_target(self) -> bool:
        """Whether the settings select the target language of a translation tokenizer."""
        return False

    @property
    def has_prompts(self) -> bool:
        """Whether prediction omits an answer or a turn, which a model then generates."""
        return False

    @property
    def is_joined(self) -> bool:
        """Whether a row consists of several texts."""
        return False

    @property
    def is_target(self) -> bool:
        """Whether the settings alone determine that the encoder's role is ``"target"``."""
        return False

    @property
    def reads_files(self) -> bool:
        """Whether each record names a file that the encoder reads. See `get_record_files`."""
        return False

    def get_record_files(self, name: str, table: pa.Table) -> list[Path]:
        """Return the file of each row of ``table``, if `reads_files`. Cache keys cover their content."""
        return []

    @abstractmethod
    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> FieldEncoder[Any]:
        """Return the encoder of the field ``name``, with ``vocab`` and the fitted ``state``. Read no file."""

    def initialize_encoder(self, name: str, inputs: FitInputs) -> FieldEncoder[Any]:
        """Return the encoder before `FieldEncoder.fit`. It may read files and ``inputs``, and is cached."""
        return self.create_encoder(name, None, {})

    def get_columns(self, name: str) -> tuple[str, ...]:
        """Return the columns that the field reads if it is called ``name``."""
        return (self.column or name,)

    def get_vocab_owner(self, name: str, fields: Mapping[str, "Field"]) -> str:
        """Return the name of the field among ``fields`` whose vocabulary the field ``name`` uses."""
        return name

    def resolve_references(self, name: str, fields: Mapping[str, "Field"]) -> Self:
        """Return the field ``name`` with the defaults that depend on other ``fields`` filled in.

        Raises:
            ValueError: It refers to an unsuitable field.
        """
        return self

    def check_statistics(self, name: str, corpus: str, statistics: Mapping[str, Any], row_count: int) -> None:
        """Raise `ValueError` if the ``statistics`` of ``corpus`` show that the field ``name`` misreads it."""

    def get_build_settings(self) -> dict[str, Any]:
        """Return the type and the settings that the build reads, as JSON."""
        settings = get_field_settings(self)
        return {key: settings[key] for key in settings if key not in self.loader_settings} | get_type_id(self)

    def get_encoding_config(
        self, name: str, fields: Mapping[str, "Field"], hash_files: HashFiles
    ) -> dict[str, Any]:
        """Return the build settings of the field ``name``, with a content hash for each file or object."""
        return self.get_build_settings()

    def _check_column(self) -> None:
        if not isinstance(self.column, str | None):
            raise TypeError(f"`column` must be the name of a column, got {self.column!r}.")


def get_field_settings(field: Field) -> dict[str, Any]:
    """Return the settings of ``field`` as JSON. An object gives its type, since the encoder has its content.

    Raises:
        TypeError: A setting has no JSON form, and is not among the field's ``object_settings``.
    """
    settings = {each.name: getattr(field, each.name) for each in dataclasses.fields(field) if each.init}
    for key, value in settings.items():
        try:
            settings[key] = to_json(value, f"`{type(field).__name__}.{key}`")
        except TypeError:
            if key not in field.object_settings:
                raise
            settings[key] = f"<{type(value).__name__}>"
    return settings


def get_type_id(field: Field) -> dict[str, Any]:
    """Return the stored keys that identify the class of ``field``."""
    type_id = {"kind": get_type_name(type(field))}
    return type_id if is_built_in(type(field)) else type_id | {"version": field.version}
