"""Give each field access to the training corpora before its encoder exists."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from lit_seq.fields.base import Field, FitInputs
from lit_seq.preprocessing.class_labels import ClassNames
from lit_seq.preprocessing.stored_padding import find_mask_column
from lit_seq.sources import HashSplitSource, Source


def create_fit_inputs(
    fields: Mapping[str, Field], sources: Sequence[Source], class_names: Sequence[ClassNames]
) -> dict[str, FitInputs]:
    """Return the inputs of each field that owns a vocabulary, given the ``class_names`` of each source."""
    # All columns are read, because they determine which records are held out.
    columns = list(dict.fromkeys(each for name, field in fields.items() for each in field.get_columns(name)))
    held_out = [
        each.with_range(0, each.start) for each in sources if isinstance(each, HashSplitSource) and each.start
    ]

    def read_tables(parts: Sequence[Source]) -> Iterator[pa.Table]:
        return (chunk.table for part in parts for chunk in part.read(columns))

    def read_training_tables(name: str) -> Iterator[pa.Table]:
        check_has_corpus(name, sources)
        return read_tables(sources)

    groups: dict[str, dict[str, Field]] = {}
    for name, field in fields.items():
        groups.setdefault(field.get_vocab_owner(name, fields), {})[name] = field
    inputs = {}
    for name, group in groups.items():
        names = (each for by_field in class_names for names in by_field.get(name, ()) for each in names)
        inputs[name] = FitInputs(
            partial(read_training_tables, name),
            sources[0].find_vocab_file if sources else lambda column: None,
            group,
            partial(read_tables, held_out),
            list(dict.fromkeys(names)),
            partial(find_mask_column, name, fields, sources),
        )
    return inputs


def check_has_corpus(name: str, sources: Sequence[Source]) -> None:
    """Raise `ValueError` if there are no ``sources`` to fit the field ``name`` to."""
    if not sources:
        raise ValueError(
            f"The field {name!r} is fitted to a training corpus, but there is none. Pass `train`, "
            "set the field's vocab, tokenizer, classes or dtype, or load a checkpoint's fields."
        )
