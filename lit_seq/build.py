"""Binarize sources into stores, with a cache that is keyed by content."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, get_args

from lit_seq.core.hashing import hash_json
from lit_seq.core.validation import check_choice
from lit_seq.fields import EncodeOptions, Field, FieldEncoders
from lit_seq.fields.code_hash import hash_custom_code
from lit_seq.fields.dependencies import resolve_fields
from lit_seq.fields.serialization import is_built_in
from lit_seq.fields.tokenization.subwords import IdMismatchError
from lit_seq.preprocessing.cache import (
    ENCODERS_DIR,
    HASHES_DIR,
    STORES_DIR,
    get_cache_dir,
    load_or_build,
    open_storage,
)
from lit_seq.preprocessing.cache_entries import CacheEntry, list_entries
from lit_seq.preprocessing.encoder_state import load_state, save_state
from lit_seq.preprocessing.executors import Executor
from lit_seq.preprocessing.field_selection import select_available_fields
from lit_seq.preprocessing.file_hashes import hash_files
from lit_seq.preprocessing.fit_inputs import check_has_corpus, create_fit_inputs
from lit_seq.preprocessing.id_assignment import IdAssignment, TokenTotals
from lit_seq.preprocessing.in_memory_build import build_in_memory
from lit_seq.preprocessing.outdated_entries import (
    check_encoders_current,
    check_labels_current,
    check_records_current,
)
from lit_seq.preprocessing.prepared_sources import (
    AliasTable,
    NotPreparedError,
    PreparedSnapshot,
    PreparedSource,
    ResolvedCorpora,
    restore_source,
)
from lit_seq.preprocessing.remote_entries import list_remote_entries
from lit_seq.preprocessing.sharded_build import MAX_FILE_NAMES, ShardedBuild
from lit_seq.preprocessing.snapshot import SourceSnapshot
from lit_seq.preprocessing.spill_buffer import SpillBuffer
from lit_seq.sources import Source
from lit_seq.store import DamagedError, Store
from lit_seq.store.arrays import VERSION, read_manifest
from lit_seq.store.remote import RemoteStorage

__all__ = ["Builder", "CacheEntry", "encode_in_memory", "get_cache_dir", "list_cache"]

_logger = logging.getLogger("lit_seq")


class Builder:
    """Fits fields and binarizes sources, once for each content. Any number of processes may share a cache.

    Args:
        fields: The fields by name.
        cache_dir: A directory or a URL. The default is ``$LIT_SEQ_CACHE``, or else the user's cache.
        local_cache_size: If ``cache_dir`` is a URL, the limit on this node's copies, such as ``"50GB"``.
        executor: Where files are read and encoded: on ``"threads"``, or on the ``"ray"`` cluster to which
            this process is connected, whose workers need the files and the cache. Both write the same store.
        word_ids: Whether each text with a subword tokenizer stores the layer ``word_ids``.

    Raises:
        TypeError: A value of ``fields`` is not a `Field`, or has settings that cannot be stored.
        ValueError: The fields are inconsistent, or ``executor`` is unknown.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        cache_dir: str | os.PathLike[str] | None = None,
        *,
        local_cache_size: float | str | None = None,
        executor: Executor = "threads",
        word_ids: bool = False,
    ) -> None:
        check_choice("executor", executor, get_args(Executor.__value__))
        self.fields = resolve_fields(fields)
        self.storage = storage = open_storage(cache_dir, local_cache_size)
        self._aliases = AliasTable(storage.root, self.fields) if isinstance(storage, RemoteStorage) else None
        self.cache_dir = self.storage.directory
        self._hashes_dir = self.cache_dir / HASHES_DIR
        self.executor, self.word_ids = executor, word_ids
        self._code_hashes: dict[type, str] = {}

    def resolve_corpora(self, corpora: Mapping[str, Source]) -> Mapping[str, Source]:
        """Return ``corpora``, such that those which were prepared in a remote cache need no files."""
        return ResolvedCorpora(corpora, self._aliases) if self._aliases else corpora

    def compute_content_hash(self, source: Source, fields: Mapping[str, Field] | None = None) -> str:
        """Return a hash of the bytes and settings of ``source``, which does not depend on its location.

        It also covers the files that the records name for ``fields``, which default to the builder's.
        """
        return self._create_snapshot(source, fields or self.fields).content_hash

    def describe_inputs(self, source: Source) -> list[str]:
        """Return a content hash for each input of ``source``: a file, a set of parallel files, or other data.

        If these are a prefix of another source's hashes, then so are the examples.
        """
        return self._create_snapshot(source, self.fields).hash_inputs()

    def get_encoding_config(self) -> dict[str, dict[str, Any]]:
        """Return each field's settings that determine its ids, with a hash for each file or object."""
        fields = self.fields
        return {name: fields[name].get_encoding_config(name, fields, self._hash_files) for name in fields}

    def fit(self, sources: Sequence[Source]) -> tuple[FieldEncoders, list[Store]]:
        """Fit the fields to all training corpora together, and binarize each in the same pass.

        Args:
            sources: The training corpora. There may be none if no field requires fitting.

        Returns:
            The encoders, and the store of each source.

        Raises:
            ValueError: A record is invalid, a source is empty or changes, or a field lacks a corpus.
        """
        snapshots = [self._create_snapshot(source, self.fields) for source in sources]
        config, content_hashes = self.get_encoding_config(), [each.content_hash for each in snapshots]
        class_names = [each.class_names for each in snapshots]
        key_parts = config, content_hashes, *(class_names if any(class_names) else ())
        key = self._compute_key(self.fields, *key_parts)
        entry, options = f"{ENCODERS_DIR}/{key}", EncodeOptions(word_ids=self.word_ids)
        inputs = create_fit_inputs(self.fields, sources, class_names)

        def load_encoders(directory: Path) -> FieldEncoders:
            state, info = load_state(directory)
            columns = [column for name, field in self.fields.items() for column in field.get_columns(name)]
            check_records_current(
                directory, info, sources, lambda: list(dict.fromkeys(columns)), self._hashes_dir
            )
            encoders = FieldEncoders.from_state(state, self.fields)
            if "revision" not in state:
                check_encoders_current(encoders, inputs, directory.name, self._hashes_dir)
            return encoders

        def build_encoders() -> FieldEncoders:
            if any(isinstance(source, PreparedSource) for source in sources):
                raise NotPreparedError
            encoders = FieldEncoders.initialize(self.fields, inputs)
            for name, encoder in encoders.items():
                if encoder.requires_fitting:
                    check_has_corpus(name, sources)
            if sources:
                encoders = self._build_stores(snapshots, encoders, options, fit=True)
            file_names = [name for source in sources for name in source.names]
            info = {"files": file_names[:MAX_FILE_NAMES], "fields": list(encoders), "reader_version": 2}
            with self.storage.lock(key):
                if (directory := self.storage.fetch_entry(entry)).exists():  # another process was first
                    return load_encoders(directory)
                save_state(directory, encoders.state(), info)
                self.storage.publish_entry(entry)
            # Unfitted encoders still share the model of the user's tokenizer: see `LoadedState`.
            return encoders if sources else load_encoders(directory)

        try:
            encoders = load_or_build(self.storage, entry, load_encoders, build_encoders)
        except NotPreparedError:
            return self.fit(list(map(restore_source, sources)))
        return encoders, [self._get_store(snapshot, encoders, options) for snapshot in snapshots]

    def encode(self, source: Source, encoders: FieldEncoders, *, predict: bool = False) -> Store:
        """Return the store of ``source``, and binarize it with the fitted ``encoders`` unless it is cached.

        With ``predict``, prompts have no answers, and targets and further texts may be absent.

        Raises:
            ValueError: A record is invalid, or the source is empty or changes.
        """
        snapshot = self._create_snapshot(source, encoders.fields)
        store = self._get_store(snapshot, encoders, EncodeOptions(predict=predict, word_ids=self.word_ids))
        for name, counts in store.info["fields"].items():
            if encoders[name].role == "target" and counts["unknown"] and not predict:
                _logger.warning(
                    f"{source.names[0]}: in the field {name!r}, {counts['unknown']:,} labels take no loss "
                    f"because the training split lacks their classes: {dict(counts['commonest_unknown'])}"
                )
        return store

    def _hash_files(self, files: Sequence[Path]) -> list[str]:
        return [file.digest for file in hash_files(files, self._hashes_dir)]

    def _create_snapshot(self, source: Source, fields: Mapping[str, Field]) -> SourceSnapshot:
        if isinstance(source, PreparedSource):
            return PreparedSnapshot(source)
        hash_source_files = partial(hash_files, directory=self._hashes_dir, executor=self.executor)
        return SourceSnapshot(source, fields, hash_source_files)

    def _compute_key(self, fields: Mapping[str, Field], *parts: object) -> str:
        """Return the cache key of ``parts``, which also covers the code of users' classes in ``fields``."""
        classes = {type(field) for field in fields.values() if not is_built_in(type(field))}
        # Memoized, because the hash covers global variables, and a key must not change during a build.
        self._code_hashes |= {cls: hash_custom_code(cls) for cls in classes - self._code_hashes.keys()}
        return hash_json([VERSION, *parts, *sorted(self._code_hashes[cls] for cls in classes)])[:32]

    def _get_store_name(
        self, snapshot: SourceSnapshot, encoders: FieldEncoders, options: EncodeOptions
    ) -> str:
        parts: list[object] = [snapshot.content_hash, encoders.fingerprint, options.predict]
        if snapshot.class_names:
            parts.append(snapshot.class_names)
        name = f"{STORES_DIR}/{self._compute_key(encoders.fields, *parts)}"
        if not (word_id_fields := sorted(encoders.get_word_id_fields(options))):
            return name
        with suppress(FileNotFoundError, DamagedError):
            if read_manifest(self.storage.fetch_entry(name))["version"] == VERSION:  # it has all word ids
                return name
        return f"{STORES_DIR}/{self._compute_key(encoders.fields, *parts, {'word_ids': word_id_fields})}"

    def _get_store(self, snapshot: SourceSnapshot, encoders: FieldEncoders, options: EncodeOptions) -> Store:
        def build_store() -> Store:
            if isinstance(snapshot, PreparedSnapshot):
                restored = self._create_snapshot(restore_source(snapshot.source), encoders.fields)
                return self._get_store(restored, encoders, options)
            self._build_stores([snapshot], encoders, options, fit=False)
            directory = self.storage.fetch_entry(self._get_store_name(snapshot, encoders, options))
            return Store.open(directory, storage=self.storage)

        def get_columns() -> list[str]:
            return select_available_fields(snapshot.source, encoders, options).get_columns(options)

        def load_store(directory: Path) -> Store:
            store = Store.open(directory, storage=self.storage)
            check_records_current(directory, store.info, [snapshot.source], get_columns, self._hashes_dir)
            check_labels_current(store, encoders)
            return store

        name = self._get_store_name(snapshot, encoders, options)
        store = load_or_build(self.storage, name, load_store, build_store)
        if self._aliases:
            self._aliases.save_alias(snapshot)
        return store

    def _build_stores(
        self,
        snapshots: Sequence[SourceSnapshot],
        encoders: FieldEncoders,
        options: EncodeOptions,
        *,
        fit: bool,
    ) -> FieldEncoders:
        """Write the store of each of ``snapshots``, and return ``encoders``, fitted to them if ``fit``."""
        selected = select_available_fields(snapshots[0].source, encoders, options)
        for snapshot, encoder in product(snapshots, selected.values()):
            encoder.check_vocab_file(snapshot.source.find_vocab_file)
        build = ShardedBuild(
            self.storage, self.executor, options, partial(self._compute_key, encoders.fields)
        )
        sources = build.encode_sources(snapshots, selected)
        with closing(SpillBuffer(self.cache_dir)) as buffer:
            tables = [each for source in sources for each in source.tables]
            totals = TokenTotals(selected, tables, buffer, is_remote=self.storage.is_remote)
            if fit:
                for owner, frequencies in totals.frequencies.items():
                    frequencies.list_held_out_tokens = partial(
                        build.list_held_out_tokens, snapshots, selected, owner
                    )
                encoders = selected.fit(totals.frequencies)
                if _changes_final_values(selected, encoders):
                    return self._build_stores(snapshots, encoders, options, fit=False)
                selected = encoders
            assignment = IdAssignment(totals, selected, options)
            for source in sources:
                name = self._get_store_name(source.snapshot, encoders, options)
                build.write_store(name, source, selected, assignment)
        return encoders


def encode_in_memory(
    source: Source, encoders: FieldEncoders, *, predict: bool = True, word_ids: bool = False
) -> Store:
    """Binarize ``source`` for serving, without the cache. Every record is an example, even an empty one.

    The arguments and exceptions are those of `Builder` and `Builder.encode`.
    """
    options = EncodeOptions(predict=predict, keep_empty=True, word_ids=word_ids)
    selected = select_available_fields(source, encoders, options)
    try:
        return build_in_memory(source, selected, options)
    except IdMismatchError as error:
        warnings.warn(str(error), stacklevel=2)
    return build_in_memory(source, selected, replace(options, accelerate=False))


def list_cache(cache_dir: str | os.PathLike[str] | None = None) -> list[CacheEntry]:
    """Return the entries of the cache in ``cache_dir``, oldest first. The default is as for `Builder`."""
    storage = open_storage(cache_dir)
    return (
        list_remote_entries(storage)
        if isinstance(storage, RemoteStorage)
        else list_entries(storage.directory)
    )


def _changes_final_values(initial: FieldEncoders, fitted: FieldEncoders) -> bool:
    """Return whether `fit` has changed a user's field that does not declare ``requires_fitting``."""
    return any(
        not (is_built_in(type(each.field)) or each.requires_fitting)
        and each.get_encoding_state() != fitted[name].get_encoding_state()
        for name, each in initial.items()
    )
