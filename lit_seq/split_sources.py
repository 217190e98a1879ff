"""Resolve the DataModule's split arguments to named sources."""

from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from lit_seq.batching import Mixture
from lit_seq.core.types import Split
from lit_seq.sources import Source, as_source, hold_out


def resolve_splits(
    arguments: Mapping[Split, Any], columns: Collection[str], cache_dir: Path, split_seed: int
) -> dict[Split, dict[str, Source]]:
    """Return the corpora of each provided split by name, without reading them.

    A split of one corpus is named after the split. The training split has several in a `Mixture`, and the
    others when their argument is a mapping whose keys are not columns.

    Args:
        arguments: The value of ``train``, ``val``, ``test`` and ``predict``.
        columns: The column paths that the fields read.
        cache_dir: The directory for downloads.
        split_seed: Determines the examples that a fraction holds out.

    Raises:
        ValueError: An evaluation split is a `Mixture`, or is a fraction of a missing training split.
    """
    top_level_columns = {column.split(".")[0] for column in columns}
    fractions = {split: float(value) for split, value in arguments.items() if isinstance(value, Real)}
    sources = {
        split: {
            name: as_source(corpus, cache_dir)
            for name, corpus in _name_corpora(split, value, top_level_columns).items()
        }
        for split, value in arguments.items()
        if value is not None and split not in fractions
    }
    if not fractions:
        return sources
    if "train" not in sources:
        raise ValueError(f"A fraction is a part of `train`, which must then be files, got {fractions}.")
    is_mixture = isinstance(arguments["train"], Mixture)
    for name, source in sources.pop("train").items():
        parts = hold_out(source, {str(split): value for split, value in fractions.items()}, split_seed)
        split: Split
        for split in ("train", *fractions):
            sources.setdefault(split, {})[name if is_mixture else split] = parts[split]
    return sources


def _name_corpora(split: Split, value: Any, columns: set[str]) -> Mapping[str, Any]:
    if isinstance(value, Mixture):
        if split != "train":
            raise ValueError(
                f"Only `train` can be a Mixture, but `{split}` is one. Evaluation counts each example "
                f"once: pass {split}={{name: files, ...}} to report each set separately."
            )
        return value.corpora
    if split != "train" and isinstance(value, Mapping) and value and columns.isdisjoint(value):
        return value
    return {split: value}
