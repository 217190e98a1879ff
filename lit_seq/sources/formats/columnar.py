"""Read Parquet and Arrow IPC files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import pyarrow as pa
import pyarrow.parquet as pq

from lit_seq.core.parallel import iterate_on_thread, map_in_threads, prefetch_first_items
from lit_seq.sources import base, partitioning
from lit_seq.sources.arrow_conversion import convert_tables, format_whole_floats, get_column_paths
from lit_seq.sources.base import Rows
from lit_seq.sources.file_source import FileSource
from lit_seq.sources.io.compression import MAX_COMPRESSION_RATIO, check_decompressed_size
from lit_seq.sources.io.local_file import FileRange, LocalFile

_MAX_BATCH_ROWS = 1 << 14
_DENSE_ROW_BYTES = 16
_PIPELINED_CHUNKS, _MAX_COLUMN_THREADS = 4, 4
_END_MARKER_BYTES = 8


class ColumnarSource(FileSource):
    """Files that Arrow reads as record batches."""

    @abstractmethod
    def _read_batches(self, file: LocalFile, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield batches that include ``columns``, or all columns if it is empty."""

    def read_tables(self, file: LocalFile) -> Iterator[pa.Table]:
        """Yield all columns of ``file``, with their stored types and missing values."""
        total_size = 0
        try:
            for batch in self._read_batches(file, ()):
                check_decompressed_size(file, total_size := total_size + batch.nbytes)
                yield pa.table(batch)
        except (pa.ArrowInvalid, OSError) as error:
            raise file.create_corruption_error(error) from None

    def read_file(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        max_unchecked_size, total_size = MAX_COMPRESSION_RATIO * file.path.stat().st_size, 0
        try:
            for table, lines in self._read_rows(file, columns):
                if total_size <= max_unchecked_size < (total_size := total_size + table.nbytes):
                    # Decoding alone reaches the limit much sooner than the consumer of the records does.
                    for size in accumulate(rows.nbytes for rows, _ in self._read_rows(file, columns)):
                        check_decompressed_size(file, size)
                yield format_whole_floats(table, columns, file.applied_fixes), lines
        except (FileNotFoundError, PermissionError):
            raise
        except (pa.ArrowInvalid, OSError) as error:
            raise file.create_corruption_error(error) from None

    def _read_rows(self, file: LocalFile, columns: Sequence[str]) -> Iterator[Rows]:
        batches = self._read_batches(file, columns)
        return convert_tables(batches, columns, file.name, file.applied_fixes, file.first_line)


@dataclass(frozen=True, repr=False)
class Parquet(ColumnarSource):
    """Parquet files. Only the requested columns are read, and ``a.b`` names a field of a struct."""

    def find_ranges(self, file: LocalFile) -> list[FileRange]:
        if file.path.stat().st_size <= partitioning.PARTITION_BYTES // 2:
            return []
        try:
            metadata = pq.read_metadata(file.path)
        except (pa.ArrowInvalid, OSError):  # reading it reports the cause
            return []
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        first_records = list(accumulate((group.num_rows for group in groups), initial=1))
        runs = _group_by_size([group.total_byte_size for group in groups], partitioning.PARTITION_BYTES)
        return [FileRange(run[0], run[-1] + 1, first_records[run[0]]) for run in runs]

    def _read_batches(self, file: LocalFile, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(file.path) as reader:
            metadata, schema = reader.metadata, reader.schema_arrow
        names = list({path[0] for path in get_column_paths(schema, columns, file.name).values()}) or None
        sizes = [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]
        batch_size = min(1 + metadata.num_rows * base.CHUNK_BYTES // max(sum(sizes), 1), _MAX_BATCH_ROWS)
        if file.path.stat().st_size < _DENSE_ROW_BYTES * metadata.num_rows:
            # The metadata counts a repeated value once, so a batch could exceed the memory.
            with pq.ParquetFile(file.path, metadata=metadata, buffer_size=base.CHUNK_BYTES) as reader:
                row_size = next(reader.iter_batches(1, columns=names)).nbytes
            batch_size = min(batch_size, 1 + base.CHUNK_BYTES // max(row_size, 1))

        def read_columns(indices: list[int], selected: list[str] | None) -> Iterator[pa.RecordBatch]:
            # Without `buffer_size`, Arrow loads an entire column of a row group, which may be gigabytes.
            options = {"metadata": metadata, "buffer_size": base.CHUNK_BYTES, "pre_buffer": False}
            with pq.ParquetFile(file.path, **options) as task_reader:
                use_threads = len(selected or schema) > 1
                yield from task_reader.iter_batches(batch_size, indices, selected, use_threads)

        def read_row_groups(indices: list[int]) -> Iterator[pa.RecordBatch]:
            if sum(sizes[index] for index in indices) < _PIPELINED_CHUNKS * base.CHUNK_BYTES:
                return read_columns(indices, names)
            # A column is decoded sequentially. With its own thread, it waits for no other after each batch.
            groups = [[name] for name in names] if names and len(names) <= _MAX_COLUMN_THREADS else [names]
            readers = [iterate_on_thread(read_columns(indices, group), 2) for group in groups]
            return map(_join_columns, zip(*readers, strict=True))

        # Each task decodes consecutive row groups of about one chunk in total.
        start, stop = (file.range.start, file.range.stop) if file.range else (0, len(sizes))
        tasks = (
            [start + index for index in run] for run in _group_by_size(sizes[start:stop], base.CHUNK_BYTES)
        )
        for batches in map_in_threads(lambda indices: prefetch_first_items(read_row_groups(indices)), tasks):
            yield from batches


@dataclass(frozen=True, repr=False)
class ArrowFile(ColumnarSource):
    """Files in Arrow's IPC file format (Feather), or in its stream format, which ``datasets`` writes."""

    def _read_batches(self, file: LocalFile, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(file.path)) as raw:
            is_file_format = raw.read(6) == b"ARROW1"
            raw.seek(0)
            if is_file_format:
                reader = pa.ipc.open_file(raw)
                yield from map(reader.get_batch, range(reader.num_record_batches))
                return
            stream, batch_end = pa.ipc.open_stream(raw), raw.tell()
            for batch in stream:
                batch_end = raw.tell()
                yield batch
            # Arrow treats the end of the file as the end of the stream, which would hide truncation.
            if not 0 < raw.tell() - batch_end <= _END_MARKER_BYTES:
                raise pa.ArrowInvalid("its stream has no end marker, as when the writer was not closed")
            if raw.tell() < raw.size():
                raise pa.ArrowInvalid("more bytes follow the end of its stream")


def _join_columns(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    schema = pa.schema([field for batch in batches for field in batch.schema])
    return pa.record_batch([column for batch in batches for column in batch.columns], schema)


def _group_by_size(sizes: Sequence[int], total_size: int) -> Iterator[list[int]]:
    """Yield runs of consecutive indices whose ``sizes`` sum to about ``total_size``."""
    run_indices = [start // total_size for start in accumulate(sizes, initial=0)]
    return (list(run) for _, run in groupby(range(len(sizes)), run_indices.__getitem__))
