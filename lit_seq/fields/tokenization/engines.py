"""Load the engines: optional libraries that run a ``tokenizer.json`` many times faster than ``tokenizers``.

They return only ids, and those may be wrong: use them through `VerifiedEngine`.
"""

import threading
from collections.abc import Callable
from queue import LifoQueue
from typing import Final

import numpy as np
import pyarrow as pa

from lit_seq.core.parallel import get_core_count
from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization.unigram_scores import scale_scores

type Encode = Callable[[pa.Array], EncodedChunk]
"""Returns the int32 ids of each string, without special tokens."""

type LoadEngine = Callable[[str], Encode]
"""Takes the content of a ``tokenizer.json``."""

_MAX_BYTES_PER_THREAD = 128 << 20


class EngineError(RuntimeError):
    """An engine is not installed, or does not support a tokenizer or a text."""


def load_gigatoken(content: str) -> Encode:
    """Load a BPE tokenizer into gigatoken, which reads Arrow's buffers without a copy. It is thread-safe."""
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(content)
    import awkward

    # On a byte-level tokenizer, concurrent calls with `parallel=False` would wait for each other.
    parallel = None if isinstance(tokenizer.backend, gigatoken.gigatoken_rs.BPETokenizer) else False

    def encode(strings: pa.Array) -> EncodedChunk:
        rows = tokenizer.encode_batch(awkward.from_arrow(strings), parallel=parallel).layout
        return EncodedChunk(rows.content.data.view(np.int32), rows.offsets.data)

    return encode


def load_tokie(content: str) -> Encode:
    """Load a WordPiece, Unigram or BPE tokenizer into tokie."""
    import tokie

    tokenizer = tokie.Tokenizer.json(scale_scores(content))
    tokenizer.threads(1)

    def encode(strings: pa.Array) -> EncodedChunk:
        ids, ends = tokenizer.batch(strings.to_pylist())
        return EncodedChunk(ids.view(np.int32), np.append(0, ends.view(np.int64)))

    return encode


ENGINES: Final[dict[str, list[LoadEngine]]] = {
    "BPE": [load_gigatoken, load_tokie],
    "WordPiece": [load_tokie],
    "Unigram": [load_tokie],
}
"""The engines to try for each class in ``tokenizers.models``, in order."""


def create_engine(load: LoadEngine, content: str) -> Encode:
    """Return ``load(content)`` for any number of threads. It loads on demand, and raises `EngineError`."""
    if load is load_gigatoken:  # loading holds the GIL, so an instance for each thread would stall them all
        return _Instance(load, content, get_core_count())
    return EnginePool(load, content)


class _Instance:
    """The result of ``load(content)``, which ``thread_count`` threads call."""

    def __init__(self, load: LoadEngine, content: str, thread_count: int = 1) -> None:
        self._load, self._content, self._thread_count = load, content, thread_count
        self._encode: Encode | None = None
        self._byte_count, self._lock = 0, threading.Lock()

    def __call__(self, strings: pa.Array) -> EncodedChunk:
        try:
            with self._lock:
                # An engine caches every distinct word, and only a reload frees that memory.
                if self._encode is None or self._byte_count > self._thread_count * _MAX_BYTES_PER_THREAD:
                    self._encode, self._byte_count = self._load(self._content), 0
                self._byte_count += strings.nbytes
                encode = self._encode
            return encode(strings)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in Rust is not an Exception
            raise EngineError(f"{type(error).__name__}: {error}") from error


class EnginePool:
    """An `Encode` that any number of threads may call, although an engine's instance serves one at a time.

    Args:
        load: Creates an instance, which takes about as long as encoding a text of the size of ``content``.
            So the pool grows only while all instances are busy, and in proportion to its input.
        content: The argument of ``load``.
    """

    def __init__(self, load: LoadEngine, content: str) -> None:
        self._load, self._content = load, content
        self._idle: LifoQueue[_Instance] = LifoQueue()
        self._instance_count = self._byte_count = 0
        self._lock = threading.Lock()

    def __call__(self, strings: pa.Array) -> EncodedChunk:
        """Return the ids of each of ``strings``, or raise `EngineError`."""
        with self._lock:
            self._byte_count += strings.nbytes
            if self._idle.empty() and self._instance_count * len(self._content) <= self._byte_count:
                self._instance_count += 1
                self._idle.put(_Instance(self._load, self._content))
        instance = self._idle.get()
        try:
            return instance(strings)
        finally:
            self._idle.put(instance)
