"""Remove the positions that a stored attention mask excludes, before any field encodes them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, takewhile

import numpy as np
import pyarrow as pa

from lit_seq.core.types import Ints
from lit_seq.fields import EncodeOptions, Field, FieldEncoders, RecordError
from lit_seq.fields.base import get_column
from lit_seq.fields.field_encoders import add_field_to_errors
from lit_seq.fields.ids import IdsEncoder
from lit_seq.fields.numbers import parse_numbers
from lit_seq.fields.tokenization.pretokenization import flatten_lists, is_list, split_words
from lit_seq.ops.windows import compute_offsets
from lit_seq.sources import Chunk, HashSplitSource, Source
from lit_seq.sources.record_batches import read_records


def find_mask_column(name: str, fields: Mapping[str, Field], sources: Sequence[Source]) -> str | None:
    """Return the column with the attention mask of the `Ids` field ``name``, if one of ``sources`` has it."""
    column, mask_column = fields[name].get_columns(name)[0], _get_default_mask_column(name, fields)
    has_mask = mask_column and any(source.find_extra_columns([column], [mask_column]) for source in sources)
    return mask_column if has_mask else None


def _get_default_mask_column(name: str, fields: Mapping[str, Field]) -> str | None:
    column = fields[name].get_columns(name)[0]
    if column.endswith("input_ids"):
        return column.removesuffix("input_ids") + "attention_mask"
    return "attention_mask" if sum(field.has_length for field in fields.values()) == 1 else None


def check_masks_complete(source: Source, encoders: FieldEncoders) -> None:
    """Raise `ValueError` if only some records of the first or last file have the default mask column."""
    while isinstance(source, HashSplitSource):
        source = source.source
    for name, encoder in encoders.items():
        is_default = isinstance(encoder, IdsEncoder) and encoder.field.attention_mask is None
        if not is_default or not (column := _get_default_mask_column(name, encoders.fields)):
            continue
        parts = source.split_by_file()
        for part in parts[:1] + parts[1:][-1:]:
            is_complete = part.find_extra_columns(encoder.field.get_columns(name)[:1], [column])
            if not is_complete and (location := _locate_missing_key(part, column)):
                raise ValueError(
                    f"{location}: {column!r} must be in all records or in none, got a record without it. "
                    "Add it, or set attention_mask=False."
                )


def _locate_missing_key(source: Source, key: str) -> str | None:
    """Return the location of the first record without ``key``, if the first batches have one with it."""
    with suppress(ValueError):  # the build reports an invalid record
        # All rows of a table have the same columns.
        batches = takewhile(lambda batch: isinstance(batch.data, list), read_records(source))
        sample = list(islice(batches, 2))
        if any(key in record for batch in sample for record in batch.data):
            for batch in chain(sample, batches):
                for record, file, line in zip(batch.data, batch.file, batch.line, strict=True):
                    if key not in record:
                        return f"{source.names[file]}, line {line}"
    return None


def get_mask_columns(encoders: FieldEncoders) -> dict[str, str]:
    """Return the column of the attention mask for each field that has one."""
    return {
        name: encoder.mask_column
        for name, encoder in encoders.items()
        if isinstance(encoder, IdsEncoder) and encoder.mask_column
    }


def warn_about_unread_masks(source: Source, encoders: FieldEncoders) -> None:
    """Log a warning if ``source`` has an attention mask that was not found when its field was fitted."""
    for name, encoder in encoders.items():
        is_unset = isinstance(encoder, IdsEncoder) and not encoder.mask_column
        if (
            is_unset
            and encoder.field.attention_mask is None
            and (column := find_mask_column(name, encoders.fields, [source]))
        ):
            logging.getLogger("lit_seq").warning(
                f"{source.names[0]}: the field {name!r} was fitted without {column!r}, so stored padding "
                f"counts as tokens. Set attention_mask={column!r} to remove it."
            )


def remove_padding(chunk: Chunk, encoders: FieldEncoders, options: EncodeOptions) -> Chunk:
    """Return ``chunk`` without the masked positions of each `Ids` field and of the fields aligned to it.

    Raises:
        RecordError: An attention mask is not as long as its ids.
    """
    table = chunk.table
    for name, mask_column in get_mask_columns(encoders).items():
        if mask_column not in table.column_names:
            continue
        members = [each for each in encoders.values() if name in (each.name, each.follows)]
        ids_column = encoders[name].get_columns(options)[0]
        with add_field_to_errors(name):
            mask = parse_numbers(get_column(chunk.table, mask_column), as_sequences=True)
            for column in {column for each in members for column in each.get_columns(options)}:
                items, offsets = _split_items(get_column(chunk.table, column))
                lengths = np.diff(offsets)
                is_padded = lengths == mask.lengths  # tags may have been stored without padding
                if column == ids_column and not is_padded[row := is_padded.argmin()]:
                    raise RecordError(
                        row,
                        f"{mask_column!r} must have one value for each of {lengths[row]} ids, got "
                        f"{mask.lengths[row]}. To ignore the column, set attention_mask=False.",
                    )
                is_kept = np.ones(len(items), bool)
                is_kept[is_padded.repeat(lengths)] = mask.values[is_padded.repeat(mask.lengths)] != 0
                unpadded = pa.LargeListArray.from_arrays(
                    compute_offsets(is_kept)[offsets], items.filter(is_kept)
                )
                table = table.set_column(table.column_names.index(column), column, unpadded)
    return replace(chunk, table=table)


def _split_items(column: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the items of each list or the words of each string in ``column``, and the row offsets."""
    if is_list(column):
        return flatten_lists(column)
    words = split_words(column)
    return words.local_vocab.take(words.values), words.bounds
