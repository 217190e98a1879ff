"""Detect the cache entries that release 0.1 built incorrectly. Each check raises `DamagedError`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from lit_seq.core.atomic_file import write_memo
from lit_seq.fields import FieldEncoders
from lit_seq.fields.base import UNKNOWN_ID, FitInputs
from lit_seq.fields.field_encoders import REVISION
from lit_seq.sources import Source
from lit_seq.store import DamagedError, Store


def check_records_current(
    directory: Path,
    info: Mapping[str, Any],
    sources: Sequence[Source],
    get_columns: Callable[[], list[str]],
    memo_dir: Path,
) -> None:
    """Raise if the entry in ``directory`` was built from misread records. This reads ``sources`` once."""
    memo_path = memo_dir / f"{directory.name}.unchanged.json"
    if "reader_version" not in info and not memo_path.exists():
        if any(source.has_changed_records(get_columns()) for source in sources):
            raise DamagedError(f"{directory} was built from records that release 0.1 misread.")
        write_memo(memo_path, True)


def check_encoders_current(
    encoders: FieldEncoders, inputs: Mapping[str, FitInputs], key: str, memo_dir: Path
) -> None:
    """Raise if the ``encoders`` of the entry ``key`` would now be fitted differently to ``inputs``."""
    memo_path = memo_dir / f"{key}-{REVISION}.json"  # the check may read the corpus
    if not memo_path.exists():
        if names := [name for name, each in inputs.items() if encoders[name].is_outdated(each)]:
            raise DamagedError(f"An earlier release fitted the fields {names} incorrectly in the entry {key}")
        write_memo(memo_path, REVISION)


def check_labels_current(store: Store, encoders: FieldEncoders) -> None:
    """Raise if ``store`` has another spelling of a class as unknown."""
    for name, counts in store.info["fields"].items():
        if encoders[name].is_categorical and counts["unknown"]:
            tokens = pa.array([token for token, _ in counts["commonest_unknown"]], pa.large_string())
            if (encoders[name].lookup_ids(tokens) != UNKNOWN_ID).any():
                raise DamagedError(f"An earlier release stored wrong labels of {name!r} in {store.path}")
