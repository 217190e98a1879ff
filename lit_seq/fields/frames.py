"""A sequence of float vectors, such as a spectrogram or a multivariate time series."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_seq.core.validation import check_choice, check_integer
from lit_seq.fields.base import EncodeOptions, FieldEncoder, FitInputs, FittedState, get_column
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.sequence import SequenceField
from lit_seq.fields.vectors import parse_vector_sequences
from lit_seq.ops.windows import compute_offsets
from lit_seq.vocab import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Frames(SequenceField):
    """Floats [time, features], which become ``input_features`` and ``attention_mask``.

    A cell is a list of frames, an Arrow tensor, a list of numbers, which has one feature, or a path.

    Attributes:
        features: The size of a frame. The default is that of the first frame in the training split.
        dtype: The stored type. ``"float16"`` halves the store. A batch is float32 in either case.
        directory: If set, a cell is the path of a ``.npy`` file, absolute or relative to this directory.
    """

    features: int | None = None
    dtype: Literal["float32", "float16"] = "float32"
    directory: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("features", self.features, 1, optional=True)
        check_choice("dtype", self.dtype, ("float32", "float16"))
        if not isinstance(self.directory, str | os.PathLike | None):
            raise TypeError(f"`directory` must be a path or None, got {self.directory!r}.")

    @property
    def reads_files(self) -> bool:
        return self.directory is not None

    def get_record_files(self, name: str, table: pa.Table) -> list[Path]:
        cells = get_column(table, self.get_columns(name)[0]).to_pylist()
        return [Path(self.directory or "", str(cell)) for cell in cells]

    def get_build_settings(self) -> dict[str, Any]:
        # The content hash of a corpus covers its files, so their directory may move.
        settings = super().get_build_settings()
        del settings["directory"]
        return settings | ({"reads_files": True} if self.reads_files else {})

    def create_encoder(self, name: str, vocab: Vocabulary | None, state: FittedState) -> "FramesEncoder":
        return FramesEncoder(name, self, vocab, state)

    def initialize_encoder(self, name: str, inputs: FitInputs) -> "FramesEncoder":
        features = self.features or self._infer_features(name, inputs)
        return self.create_encoder(name, None, {"features": features})

    def _infer_features(self, name: str, inputs: FitInputs) -> int | None:
        try:
            tables = inputs.read_tables()
        except ValueError:
            raise ValueError(
                f"`features` of the field {name!r} must be an integer without a training split, got None. "
                "Set it, pass `train`, or load a checkpoint's fields."
            ) from None
        encoder = self.create_encoder(name, None, {"features": None})
        with suppress(RecordError):  # The build raises it again, with the file and the line.
            for record in (table[row : row + 1] for table in tables for row in range(len(table))):
                if len(frames := encoder.encode(record, EncodeOptions()).values):
                    return int(frames.shape[1])
        return None


class FramesEncoder(FieldEncoder[Frames]):
    """A fitted `Frames`."""

    pad = 0
    supports_packing = True

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.field.dtype)

    def encode(self, table: pa.Table, options: EncodeOptions) -> EncodedChunk:
        column, features = self.read_column(table), self.fitted_state["features"]
        if self.field.reads_files != (column.type == pa.large_string()) and len(column):
            raise RecordError(
                0,
                "a cell must be the path of a .npy file if `directory` is set, and else a list of frames, "
                f"got {column[0].as_py()!r:.80} with directory={self.field.directory!r}.",
            )
        if self.field.reads_files:
            chunk = _load_files(self.field.get_record_files(self.name, table), features)
        else:
            chunk = parse_vector_sequences(column, features)
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(chunk.values, self.dtype)
        if not (is_finite := np.isfinite(values)).all():
            row, value = chunk.find_row(is_finite.all(axis=1).argmin()), chunk.values[~is_finite][0]
            raise RecordError(row, f"frames must be finite in {self.dtype}, got {value}. Replace the value.")
        return EncodedChunk(values, chunk.offsets)

    def collate(self, values: "Tensor", mask: "Tensor | None") -> Any:
        return {"input_features": values.float(), "attention_mask": mask}


def _load_files(paths: list[Path], features: int | None) -> EncodedChunk:
    """Return one row for each of the ``.npy`` files ``paths``, or raise `RecordError`."""
    arrays: list[NDArray[Any]] = []
    for row, path in enumerate(paths):
        try:
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        except (OSError, ValueError) as error:
            raise RecordError(row, f"{str(path)!r} must be a readable .npy file: {error}") from None
        frames = array[:, None] if array.ndim == 1 else array
        if (
            array.dtype.kind not in "biuf"
            or frames.ndim != 2
            or frames.shape[1] != (features or frames.shape[1] or 1)
        ):
            raise RecordError(
                row,
                f"{str(path)!r} must contain numbers of shape [time, {features or 'features'}], got "
                f"{array.dtype} of shape {list(array.shape)}.",
            )
        features = frames.shape[1]
        arrays.append(frames)
    values = np.concatenate(arrays) if arrays else np.zeros((0, features or 1))
    return EncodedChunk(values, compute_offsets(np.array([len(each) for each in arrays], np.int64)))
