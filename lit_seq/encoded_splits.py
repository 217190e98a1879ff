"""The corpora of a run as ids: the fitted fields, the stores, and the hashes that identify them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Final, Self

import numpy as np

from lit_seq.build import Builder
from lit_seq.core.types import Split
from lit_seq.fields import FieldEncoders
from lit_seq.fields.base import get_field_settings
from lit_seq.loading.dataset import get_cached_arrays
from lit_seq.sources import Source
from lit_seq.sources.file_order import (
    InputRange,
    ReorderedSource,
    SavedRange,
    get_input_names,
    get_original_source,
)
from lit_seq.store import Store

HASH_LENGTH: Final = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodedSplits:
    """The base of `DataPipeline` that fits the fields and builds each split, on first use.

    Attributes:
        sources: The corpora of each provided split, by name.
        builder: Fits the fields, and binarizes the corpora.
        restored_encoders: A checkpoint's encoders, which replace those fitted to the training split.
        restored_field_settings: The value of `field_settings`, if it must not be computed from the files.
    """

    sources: Mapping[Split, Mapping[str, Source]]
    builder: Builder
    restored_encoders: FieldEncoders | None = None
    restored_field_settings: Mapping[str, Any] | None = None
    _stores: dict[Split, dict[str, Store]] = field(default_factory=dict, repr=False)

    @cached_property
    def encoders(self) -> FieldEncoders:
        """The fitted fields. Fitting them also binarizes the training split."""
        if self.restored_encoders is not None:
            return self.restored_encoders
        corpora = self.sources.get("train", {})
        encoders, stores = self.builder.fit(list(corpora.values()))
        if corpora:
            self._stores["train"] = dict(zip(corpora, stores, strict=True))
        return encoders

    @cached_property
    def field_settings(self) -> Mapping[str, Any]:
        """The settings of each field, with a content hash in place of a file or an object."""
        if self.restored_field_settings is not None:
            return self.restored_field_settings
        described = self.builder.get_encoding_config()
        for name, each in self.builder.fields.items():
            settings = get_field_settings(each)
            described[name] |= {key: settings[key] for key in ("column", *each.loader_settings)}
        return described

    @cached_property
    def training_files(self) -> tuple[dict[str, list[str]], dict[str, list[list[Any]]]]:
        """The ``file_hashes`` and the ``file_ranges`` of a `DataState`."""
        file_hashes, file_ranges = {}, {}
        for name, source in self.sources.get("train", {}).items():
            store, file_count = self.get_stores("train")[name], len(source.names)
            hashes, last_lines = [store.info["content"][:HASH_LENGTH]], [0]
            if file_count > 1:
                hashes = self.hash_inputs(get_original_source(source))
                compute = partial(_find_last_lines, store, file_count)
                last_lines = get_cached_arrays(store, "last-lines", compute)["lines"].tolist()
            ranges = (
                source.ranges
                if isinstance(source, ReorderedSource)
                else list(map(InputRange, range(len(hashes))))
            )
            file_hashes[name] = [hashes[each.input_index] for each in ranges]
            file_ranges[name] = [
                list(SavedRange(*ranges[index], file_name, last_lines[index] if file_name else None))
                for index, file_name in enumerate(get_input_names(source, len(ranges)))
            ]
        return file_hashes, file_ranges

    def hash_inputs(self, source: Source) -> list[str]:
        """Return the content hash of each file of ``source``, or of each set of parallel files."""
        return [each[:HASH_LENGTH] for each in self.builder.describe_inputs(source)]

    def select_id_settings(self, field_settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return those of the `field_settings` of this or another pipeline that determine the ids."""
        ignored = {name: {"column", *each.loader_settings} for name, each in self.builder.fields.items()}
        return {
            name: {key: value for key, value in settings.items() if key not in ignored.get(name, ())}
            for name, settings in field_settings.items()
        }

    def with_training_sources(self, sources: Mapping[str, Source]) -> Self:
        """Return a pipeline that trains on ``sources``. It shares no store with this one."""
        return replace(self, sources={**self.sources, "train": sources}, _stores={})

    def get_stores(self, split: Split) -> dict[str, Store]:
        """Return the store of each corpus of ``split``, building those that are not cached.

        Raises:
            ValueError: The split was not provided.
        """
        if split not in self.sources:
            raise ValueError(
                f"There is no {split!r} split, only {list(self.sources)}. Pass `{split}=` files."
            )
        encoders = self.encoders
        if split not in self._stores:
            self._stores[split] = {
                name: self.builder.encode(source, encoders, predict=split == "predict")
                for name, source in self.sources[split].items()
            }
        return self._stores[split]

    def get_store_hashes(self, split: Split) -> list[str]:
        """Return the content hash of each corpus of ``split``, as it was when it was built."""
        return [store.info["content"][:HASH_LENGTH] for store in self.get_stores(split).values()]

    def _replace_with_encoders(self, **changes: Any) -> Self:
        """Return a pipeline with ``changes`` that shares the fitted fields and the stores."""
        pipeline = replace(self, **changes)
        vars(pipeline).update(encoders=self.encoders, field_settings=self.field_settings)
        return pipeline


def _find_last_lines(store: Store, file_count: int) -> dict[str, Any]:
    """Return ``lines``: the line of the last example from each file, or 0 if there is none."""
    counts = store.count_examples_by_file(file_count)
    lines = np.zeros_like(counts)
    lines[counts > 0] = store.origins(counts.cumsum()[counts > 0] - 1)[1]
    return {"lines": lines}
