"""Run the tokenizers that ``transformers`` implements in Python, such as those of ESM and ByT5."""

import base64
import tempfile
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lit_seq.fields.encoded_chunk import EncodedChunk
from lit_seq.fields.tokenization.pretrained import import_hf_module
from lit_seq.fields.tokenization.subwords import SubwordTokenizer
from lit_seq.ops.windows import compute_offsets


class SlowTokenizerAdapter(SubwordTokenizer):
    """A tokenizer whose state contains its saved files. `encode_texts` returns no ``word_ids``."""

    @cached_property
    def backend(self) -> Any:
        with tempfile.TemporaryDirectory() as directory:
            for name, content in self.state["files"].items():
                Path(directory, Path(name).name).write_bytes(base64.b64decode(content))
            auto_tokenizer = import_hf_module("transformers").AutoTokenizer
            return auto_tokenizer.from_pretrained(directory, trust_remote_code=False)

    def encode_texts(
        self, strings: pa.Array, *, word_ids: bool = False, accelerate: bool = True
    ) -> EncodedChunk:
        argument = "text_target" if self.is_target else "text"
        encode = partial(self.backend, add_special_tokens=False, verbose=False)
        rows = [encode(**{argument: text})["input_ids"] for text in strings.to_pylist()]
        lengths = np.array(list(map(len, rows)))
        return EncodedChunk(np.fromiter(chain.from_iterable(rows), np.int32), compute_offsets(lengths))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids))

    def _encode_pretokenized(self, words: pa.Array) -> EncodedChunk:
        return self.encode_texts(words)
