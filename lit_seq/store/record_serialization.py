"""Serialize a record to a type code and bytes, without pickle.

A flat record is stored as raw little-endian numbers, so reading it needs no parsing. Any other record is
stored as JSON, followed by the bytes of its arrays.
"""

import json
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

# A type code is an index into DESERIALIZERS, so the order of these tuples is part of the file format.
_LIST_DTYPES: Final = ("<u1", "<u2", "<i4", "<i8")
_ARRAY_DTYPES: Final = tuple(map(np.dtype, (*_LIST_DTYPES, "<i2", "<f2", "<f4", "<f8", "?")))
_TENSOR_DTYPES: Final = (torch.uint8, torch.int32, torch.int64, torch.float32, torch.bool)
_BYTES_CODE, _TEXT_CODE, _JSON_CODE, _FIRST_LIST_CODE = range(4)
_FIRST_ARRAY_CODE: Final = _FIRST_LIST_CODE + len(_LIST_DTYPES)
_FIRST_TENSOR_CODE: Final = _FIRST_ARRAY_CODE + len(_ARRAY_DTYPES)

_JSON_SIZE = struct.Struct("<Q")
_JSON_SCALARS = {type(None), bool, int, float, str}


def serialize_record(record: Any) -> tuple[int, bytes]:
    """Return the type code and the bytes of ``record``, or raise `TypeError` for an unsupported type."""
    if isinstance(record, bytes):
        return _BYTES_CODE, record
    if type(record) is str:
        return _TEXT_CODE, record.encode()
    if type(record) is list and set(map(type, record)) == {int}:
        for type_code, struct_format in enumerate("BHiq", _FIRST_LIST_CODE):
            with suppress(struct.error):
                return type_code, struct.pack(f"<{len(record)}{struct_format}", *record)
    if type(record) is np.ndarray and record.ndim == 1 and record.dtype in _ARRAY_DTYPES:
        return _FIRST_ARRAY_CODE + _ARRAY_DTYPES.index(record.dtype), record.tobytes()
    if isinstance(record, Tensor) and record.ndim == 1 and len(record) and record.dtype in _TENSOR_DTYPES:
        return _FIRST_TENSOR_CODE + _TENSOR_DTYPES.index(record.dtype), _serialize_tensor(record)
    blobs = bytearray()
    text = json.dumps(_to_json(record, blobs), separators=(",", ":")).encode()
    return _JSON_CODE, _JSON_SIZE.pack(len(text)) + text + blobs


def _serialize_tensor(tensor: Tensor) -> bytes:
    # View as uint8, because NumPy lacks some torch dtypes. The copy excludes the rest of a view's storage.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def _to_json(value: Any, blobs: bytearray) -> Any:
    """Convert ``value`` to JSON whose objects are ``{tag: content}``. Append binary data to ``blobs``."""
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, list | tuple):
        items = value if set(map(type, value)) <= _JSON_SCALARS else [_to_json(item, blobs) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key, blobs), _to_json(item, blobs)] for key, item in value.items()]}
    if isinstance(value, np.generic) and type(value.item()) in _JSON_SCALARS:
        return value.item()
    attributes: list[Any]
    if isinstance(value, bytes):
        tag, attributes, data = "bytes", [], value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        dtype = value.dtype.newbyteorder("<")
        tag, attributes, data = "array", [dtype.str, value.shape], value.astype(dtype).tobytes()
    elif isinstance(value, Tensor):
        tag, attributes, data = "tensor", [str(value.dtype), value.shape], _serialize_tensor(value)
    else:
        raise TypeError(
            "A record must consist of None, numbers, strings, bytes, numeric arrays, tensors, lists, tuples "
            f"and dicts, got {type(value).__name__}."
        )
    blobs += data
    return {tag: [len(blobs) - len(data), len(blobs), *attributes]}


_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def _deserialize_json(data: bytes) -> Any:
    blob_start = _JSON_SIZE.size + _JSON_SIZE.unpack_from(data)[0]

    def decode_tag(node: dict[str, Any]) -> Any:
        ((tag, content),) = node.items()
        if tag == "dict":
            return dict(content)
        if tag == "tuple":
            return tuple(content)
        blob = data[blob_start + content[0] : blob_start + content[1]]
        if tag == "bytes":
            return blob
        dtype, shape = content[2:]
        if tag == "array":
            return _deserialize_array(dtype, blob).reshape(shape)
        return _deserialize_tensor(_TORCH_DTYPES[dtype], blob).reshape(shape)

    return json.loads(data[_JSON_SIZE.size : blob_start].decode(), object_hook=decode_tag)


def _deserialize_list(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(data, dtype).tolist()


def _deserialize_array(dtype: np.dtype[Any], data: bytes) -> Any:
    return np.frombuffer(bytearray(data), dtype)


def _deserialize_tensor(dtype: torch.dtype, data: bytes) -> Any:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)


DESERIALIZERS: Final[tuple[Callable[[bytes], Any], ...]] = (
    bytes,
    bytes.decode,
    _deserialize_json,
    *(partial(_deserialize_list, np.dtype(dtype)) for dtype in _LIST_DTYPES),
    *(partial(_deserialize_array, dtype) for dtype in _ARRAY_DTYPES),
    *(partial(_deserialize_tensor, dtype) for dtype in _TENSOR_DTYPES),
)
