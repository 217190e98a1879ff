"""Encode a source with fitted encoders, without the cache."""

from lit_seq.core.parallel import map_in_threads
from lit_seq.fields import EncodeOptions, FieldEncoders
from lit_seq.preprocessing.chunk_encoding import ChunkEncoder, add_location_to_errors, select_columns
from lit_seq.preprocessing.class_labels import read_class_names
from lit_seq.preprocessing.id_assignment import IdAssignment, PartFinalizer, PendingPart, TokenTotals
from lit_seq.preprocessing.part_buffer import PartBuffer
from lit_seq.preprocessing.referenced_files import split_by_file_size
from lit_seq.preprocessing.sharded_build import MAX_FILE_NAMES, create_empty_error
from lit_seq.preprocessing.spill_buffer import SpillBuffer
from lit_seq.preprocessing.stored_padding import check_masks_complete, warn_about_unread_masks
from lit_seq.sources import Source
from lit_seq.store import Store
from lit_seq.store.writer import expand_file_ranges


def build_in_memory(source: Source, encoders: FieldEncoders, options: EncodeOptions) -> Store:
    """Return the store of ``source``, as a single part. An invalid or empty source raises `ValueError`."""
    check_masks_complete(source, encoders)
    warn_about_unread_masks(source, encoders)
    encode = ChunkEncoder(encoders, options, source.names, read_class_names(source, encoders.fields))
    chunks = source.read_with_extra_columns(*select_columns(source, encoders, options))
    buffer = PartBuffer()
    for result in map_in_threads(encode, split_by_file_size(chunks, encoders.fields), max_threads=32):
        buffer.add(result)
    summary, arrays = buffer.finish(), buffer.final.concatenate()
    if not len(arrays.get("lines", ())):
        raise create_empty_error(source)
    pending = buffer.pending.concatenate()
    part = PendingPart(summary, lambda _: pending)
    assignment = IdAssignment(TokenTotals(encoders, [part], SpillBuffer(None)), encoders, options)
    finalizer = PartFinalizer(encoders, options, assignment.unknown_ids)
    with add_location_to_errors(
        source.names, expand_file_ranges(arrays["files"], len(arrays["lines"])), arrays["lines"]
    ):
        finalized, layers = finalizer.finalize(part, assignment.get_ids(part))
    info = {
        "files": source.names[:MAX_FILE_NAMES],
        "examples": len(arrays["lines"]),
        "blanks": len(arrays["blanks"]),
        "fields": assignment.summarize_fields([part]),
    }
    columns = [(name, (summary["layers"] | layers)[name]) for name in encoders]
    return Store.from_arrays(
        arrays | finalized.concatenate(), {"key": None, "columns": columns, "info": info}
    )
