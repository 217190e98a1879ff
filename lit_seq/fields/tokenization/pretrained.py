"""Load or train a Hugging Face tokenizer once, and serialize it as JSON."""

import base64
import importlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa

from lit_seq.core.strings import STRING
from lit_seq.fields.base import FittedState
from lit_seq.fields.serialization import to_json
from lit_seq.fields.tokenization.templates import SpecialTokenTemplate
from lit_seq.fields.tokenization.unigram_scores import restore_scores
from lit_seq.vocab import Special, Vocabulary

type _Serialized = tuple[FittedState, list[SpecialTokenTemplate]]
"""A tokenizer's content, and its templates for one text and for a pair."""

OPTION_KEYS: Final = frozenset({"truncation_side", "target"})
"""The keys that a serialized tokenizer has only if they differ from the default. Release 0.1 lacks them."""

_SURROGATE_PATTERN: Final = re.compile("[\ud800-\udfff]")
_SENTINEL_PATTERN: Final = re.compile(r"<extra_id_(0|[1-9][0-9]*)>")
# A tokenizer.json alone does not record the role of each special token.
_CONVENTIONAL_TOKENS: Final = {
    "eos": ("[SEP]", "</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "bos": ("[CLS]", "<s>", "<bos>", "<cls>", "<|begin_of_text|>", "<|endoftext|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "unk": ("[UNK]", "<unk>"),
    "mask": ("[MASK]", "<mask>"),
}


class LoadedState(dict[str, Any]):
    """A serialized tokenizer with its `copy_backend`, which spares a build from loading it again.

    The user may modify the shared model after the build, so a copy or a pickle of this is a plain dict.
    """

    def __init__(self, state: FittedState, backend: Any) -> None:
        super().__init__(state)
        self.backend = backend

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def import_hf_module(name: str) -> Any:
    """Import the library ``name`` of the ``hf`` extra, or raise an `ImportError` with the install command."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f'This tokenizer needs {name}: run pip install ".[hf]"') from error


def find_tokenizer_files(tokenizer: object) -> list[Path] | None:
    """Return the files that define a local ``tokenizer``, or None for a Hub name or an object.

    Raises:
        FileNotFoundError: ``tokenizer`` is a path that does not exist.
    """
    if not isinstance(tokenizer, str | os.PathLike):
        return None
    path = Path(tokenizer).expanduser()
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.suffix in (".json", ".txt", ".model", ".jinja"))
    if path.exists():
        return [path]
    if isinstance(tokenizer, os.PathLike) or path.suffix == ".json" or tokenizer.startswith(("/", ".", "~")):
        raise FileNotFoundError(
            f"The tokenizer {path} does not exist. The working directory is {Path.cwd()}."
        )
    return None


def read_saved_limit(path: Path) -> dict[str, int | None]:
    """Return the ``limit`` that replaces the truncation length in the file ``path``, if it has one.

    That length only records the last call before the file was saved. The model's is in an adjacent file.
    """
    with path.open("rb") as file:
        if not re.search(rb'"truncation"\s*:\s*\{', file.read(1024)):
            return {}
    config = path.with_name("tokenizer_config.json")
    limit = json.loads(config.read_bytes()).get("model_max_length") if config.exists() else None
    return {"limit": _parse_limit(limit)}


def load_tokenizer(tokenizer: Any, *, offline: bool = False) -> Any:
    """Load ``tokenizer`` from a Hub name, a directory or a file, without running any code that it includes.

    Raises:
        ValueError: It cannot be loaded.
    """
    if not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    path = Path(tokenizer).expanduser()
    if path.is_file():
        return import_hf_module("tokenizers").Tokenizer.from_file(str(path))
    name = str(path) if path.is_dir() else tokenizer
    try:
        return import_hf_module("transformers").AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=offline
        )
    except OSError as error:
        raise ValueError(
            "`tokenizer` must be 'chars', 'bytes', 'bpe' or a Hugging Face name, file or object, got "
            f"{tokenizer!r}, which could not be loaded: {error}"
        ) from error


def load_backend(content: str, *, exact: bool = True) -> Any:
    """Return the tokenizer whose ``to_str`` gave ``content``. Without ``exact``, scores may be rounded."""
    backend = import_hf_module("tokenizers").Tokenizer.from_str(content)
    if exact:
        restore_scores(backend, content)
    return backend


def copy_backend(backend: Any) -> Any:
    """Return a ``tokenizers.Tokenizer`` without truncation and padding that shares only its large model."""
    tokenizers = import_hf_module("tokenizers")
    copy = tokenizers.Tokenizer(tokenizers.models.BPE())
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, name, getattr(backend, name))
    copy = tokenizers.Tokenizer.from_str(copy.to_str())  # not every component supports `deepcopy`
    copy.model = backend.model
    copy.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    copy.encode_special_tokens = backend.encode_special_tokens
    return copy


def serialize_tokenizer(tokenizer: Any, *, exact: bool = True) -> dict[str, Any]:
    """Return all that determines the ids of ``tokenizer``, as JSON.

    ``exact=False`` may round a Unigram model's scores. Cache keys and checkpoints hash that form.

    Raises:
        TypeError: It is not a Hugging Face tokenizer.
        ValueError: It uses BPE dropout.
    """
    backend = _get_backend(tokenizer)
    truncation = getattr(backend, "truncation", None) or {}
    limit = getattr(tokenizer, "model_max_length", None) or truncation.get("max_length")
    content, (single, pair) = (
        _serialize_fast(backend, exact) if _is_fast(backend) else _serialize_slow(tokenizer)
    )
    uses_type_ids = "token_type_ids" in getattr(tokenizer, "model_input_names", ["token_type_ids"])
    state = {
        **content,
        "plain_specials": getattr(tokenizer, "split_special_tokens", None) or content["plain_specials"],
        "limit": _parse_limit(limit),
        "roles": _find_special_roles(tokenizer, backend),
        "single": single.ids,
        "pair": pair.ids,
        "types": pair.type_ids if uses_type_ids and any(map(any, pair.type_ids or ())) else None,
        "chat_template": getattr(tokenizer, "chat_template", None),
        **get_options(tokenizer),
    }
    return LoadedState(state, copy_backend(backend)) if _is_fast(backend) else state


def get_options(tokenizer: Any) -> dict[str, Any]:
    """Return the `OPTION_KEYS` that apply to ``tokenizer``. ``target`` is the template of a translation."""
    backend, options = _get_backend(tokenizer), dict[str, Any]()
    truncation = getattr(backend, "truncation", None) or {}
    if getattr(tokenizer, "truncation_side", truncation.get("direction")) == "left":
        options["truncation_side"] = "left"
    has_target_model = hasattr(tokenizer, "spm_target")  # Marian
    if has_target_model or (
        getattr(tokenizer, "tgt_lang", None) and hasattr(tokenizer, "_switch_to_target_mode")
    ):
        serialize = _serialize_fast if _is_fast(backend) else _serialize_slow
        tokenizer._switch_to_target_mode()
        try:
            target_ids = serialize(backend)[1][0].ids
        finally:
            tokenizer._switch_to_input_mode()
        if has_target_model or target_ids != serialize(backend)[1][0].ids:
            options["target"] = target_ids
    return options


def get_named_tokens(tokenizer: Any) -> dict[str, Any]:
    """Return the variables such as ``sep_token`` that ``tokenizer`` gives a chat template, as a state key."""
    tokens = getattr(tokenizer, "special_tokens_map", None)
    return {} if tokens is None else {"named_tokens": to_json(tokens, "`special_tokens_map`")}


def extract_vocab(tokenizer: Any, state: FittedState) -> Vocabulary:
    """Return the vocabulary of ``tokenizer``, with the special tokens in its serialized ``state``."""
    ids = _get_backend(tokenizer).get_vocab()
    tokens, indices = list(ids), np.fromiter(ids.values(), np.int64, len(ids))
    if _SURROGATE_PATTERN.search("".join(tokens)):  # CANINE has all code points, but UTF-8 does not
        tokens = [token.encode(errors="backslashreplace").decode() for token in tokens]
    order = np.full(indices.max() + 1, len(tokens))  # an id without a token gets the empty string
    order[indices] = np.arange(len(tokens))
    roles = {f"extra_{index}": index for index in np.flatnonzero(order == len(tokens)).tolist()}
    strings = pa.array([*tokens, ""], STRING).take(order)
    return Vocabulary(strings, roles=dict(state["roles"]) | roles, distinct=True)


def train_bpe(texts: Iterator[list[str]], specials: Sequence[Special], size: int, min_count: int) -> Any:
    """Train a byte-level BPE on batches of ``texts``, with at most ``size`` tokens after the ``specials``."""
    tokenizers = import_hf_module("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size + len(specials),
        min_frequency=min_count,
        special_tokens=list(map(str, specials)),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _parse_limit(limit: float | None) -> int | None:
    return int(limit) if limit and limit < 1e9 else None  # transformers uses 1e30 for no limit


def _is_fast(backend: Any) -> bool:
    return hasattr(backend, "to_str")


def _get_backend(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not _is_fast(backend) and not hasattr(backend, "save_pretrained"):
        raise TypeError(
            f"`tokenizer` must come from tokenizers or transformers, got a {type(tokenizer).__name__}. "
            "Tokenize with it beforehand, and read the result with Ids."
        )
    return backend


def _serialize_fast(backend: Any, exact: bool = True) -> _Serialized:
    splits_special_tokens = bool(backend.encode_special_tokens)
    if backend.truncation or backend.padding:  # enabled by the last call, or in the saved file
        backend = load_backend(backend.to_str(), exact=exact)
        backend.no_truncation()
        backend.no_padding()
    if dropout := getattr(backend.model, "dropout", None):
        raise ValueError(f"The tokenizer's BPE dropout must be None, got {dropout}. Text is tokenized once.")
    # A tokenizer for DNA or music may produce no token for a letter.
    last_id = backend.get_vocab_size(with_added_tokens=False) - 1
    has_letter = backend.token_to_id("a") is not None
    probe = "a" if has_letter else backend.decode([last_id], skip_special_tokens=False)
    templates = [
        SpecialTokenTemplate.from_encoding(encoding.ids, encoding.type_ids, encoding.sequence_ids, text_count)
        for text_count, encoding in enumerate([backend.encode(probe), backend.encode(probe, probe)], 1)
    ]
    return {"json": backend.to_str(), "plain_specials": splits_special_tokens}, templates


def _serialize_slow(tokenizer: Any) -> _Serialized:
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        paths = sorted(Path(directory).glob("*.*"))
        files = {path.name: base64.b64encode(path.read_bytes()).decode() for path in paths}
    templates = []
    for texts in ([[-1]], [[-1], [-2]]):  # a negative id is a placeholder for a text
        ids = tokenizer.build_inputs_with_special_tokens(*texts)
        type_ids = [*tokenizer.create_token_type_ids_from_sequences(*texts), *[0] * len(ids)]
        sequence_ids = [~index if index < 0 else None for index in ids]
        templates.append(SpecialTokenTemplate.from_encoding(ids, type_ids, sequence_ids, len(texts)))
    return {"files": files, "plain_specials": False}, templates


def _find_special_roles(tokenizer: Any, backend: Any) -> list[tuple[str, int]]:
    added = backend.get_added_tokens_decoder() if _is_fast(backend) else tokenizer.added_tokens_decoder
    special_ids = {token.content: index for index, token in sorted(added.items()) if token.special}
    roles = {}
    for role, tokens in _CONVENTIONAL_TOKENS.items():
        if hasattr(tokenizer, "eos_token_id"):
            names = (role, {"bos": "cls", "eos": "sep"}.get(role, role))
            candidates = [getattr(tokenizer, f"{name}_token_id") for name in names]
        else:
            candidates = [special_ids.get(token) for token in tokens]
        if candidates := [index for index in candidates if index is not None]:
            roles[role] = candidates[0]
    # The lengths identify the padding, so any id can pad.
    roles.setdefault("pad", roles.get("eos", roles.get("unk", 0)))
    for token, index in special_ids.items():
        if index not in roles.values():
            sentinel = _SENTINEL_PATTERN.fullmatch(token)
            roles[f"sentinel_{sentinel[1]}" if sentinel else f"extra_{index}"] = index
    return list(roles.items())
