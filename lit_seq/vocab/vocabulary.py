"""The mapping between tokens and ids."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, count, repeat
from pathlib import Path
from types import EllipsisType, MappingProxyType
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from lit_seq.core.atomic_file import open_atomic
from lit_seq.core.strings import get_utf8_buffers
from lit_seq.core.types import Ints
from lit_seq.ops.nesting import is_container
from lit_seq.vocab import serialization
from lit_seq.vocab.special import Special
from lit_seq.vocab.token_conversion import is_token_list, to_list, to_string_array, to_token

_FORMAT_VERSION = 1


class Vocabulary:
    """An immutable list of distinct tokens, in which a token's id is its index.

    Two vocabularies are equal if their tokens, order and roles are equal. Counts are not compared.

    Args:
        tokens: Strings and `Special` tokens in id order, or an Arrow array of strings.
        counts: [len(tokens)], the frequency of each token.
        roles: Additional special tokens as ``{role: id}``. Several roles may share an id.
        distinct: Whether the tokens are known to be distinct, which skips the slow duplicate check.

    Raises:
        TypeError: ``tokens`` is not an ordered collection.
        ValueError: A token is duplicated or null, or ``counts`` or ``roles`` does not match ``tokens``.

    >>> from lit_seq.vocab import PAD, UNK
    >>> vocab = Vocabulary([UNK, PAD, "b", "a", "c"])
    >>> vocab.encode([["a", "z"], ["b", "<pad>", PAD]]), vocab.decode([3, 4])
    ([[3, 0], [2, 0, 1]], ['a', 'c'])
    """

    def __init__(
        self,
        tokens: Iterable[Any],
        counts: ArrayLike | None = None,
        *,
        roles: Mapping[str, int] | None = None,
        distinct: bool = False,
    ) -> None:
        role_ids: dict[str, int] = {}
        if not is_container(tokens) or isinstance(tokens, Mapping | set | frozenset):
            raise TypeError(f"`tokens` must be a list in id order, got a {type(tokens).__name__}.")
        if not isinstance(tokens, pa.Array | pa.ChunkedArray):
            tokens = to_list(tokens)
            tokens = tokens if is_token_list(tokens) else list(map(to_token, tokens))
            for index in compress(count(), map(isinstance, tokens, repeat(Special))):
                if role_ids.setdefault(tokens[index].role, index) != index:
                    raise ValueError(f"`tokens` must be distinct, got a duplicate of {tokens[index]!r}.")
        for role, index in (roles or {}).items():
            if role_ids.setdefault(role, index) != index:
                raise ValueError(f"`roles[{role!r}]` must be {role_ids[role]}, as in `tokens`, got {index}.")
        self._initialize(to_string_array(tokens), counts, role_ids)
        if distinct:
            return
        values, value_counts = self._non_special_spellings.drop_null().value_counts().flatten()
        if duplicates := values.filter(pc.greater(value_counts, 1))[:1].to_pylist():
            raise ValueError(f"`tokens` must be distinct, got a duplicate of {duplicates[0]!r}.")

    def _initialize(self, spellings: pa.Array, counts: ArrayLike | None, roles: Mapping[str, int]) -> None:
        if spellings.null_count:
            raise ValueError(f"`tokens` must be strings, got {spellings.null_count} nulls.")
        for role, index in roles.items():
            if not 0 <= index < len(spellings):
                raise ValueError(f"`roles[{role!r}]` must be from 0 to {len(spellings) - 1}, got {index}.")
        self._spellings = spellings
        self._counts = None if counts is None else validate_counts(counts, len(spellings))
        self._roles = {role: int(index) for role, index in roles.items()}
        self._specials: dict[int, Special] = {}
        for role, index in self._roles.items():  # an id with several roles decodes as the first
            self._specials.setdefault(index, Special(role, spellings[index].as_py()))

    def __len__(self) -> int:
        return len(self._spellings)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tokens)

    def __contains__(self, token: object) -> bool:
        return to_token(token) in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens, {len(self._specials)} of them special>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self.state(),)

    @property
    def spellings(self) -> pa.Array:
        """The string form of every token, special ones included, as an Arrow ``large_string`` array."""
        return self._spellings

    @property
    def counts(self) -> Ints | None:
        """The frequency of each token as a read-only array, [len(self)], or None if unknown."""
        return self._counts

    @property
    def roles(self) -> Mapping[str, int]:
        """The id of each special role."""
        return MappingProxyType(self._roles)

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the tokens, their order and the roles."""
        data, offsets = get_utf8_buffers(self._spellings)
        digest = hashlib.sha256(json.dumps([len(self), self._roles], sort_keys=True).encode())
        digest.update(np.diff(offsets).astype("<i8", copy=False).data)
        digest.update(data.data)
        return digest.hexdigest()

    @overload
    def special_id(self, role: str) -> int: ...
    @overload
    def special_id[T](self, role: str, default: T) -> int | T: ...
    def special_id[T](self, role: str, default: T | EllipsisType = ...) -> int | T:
        """Return the id of ``role``, a role name or a `Special`, or ``default`` if no token has that role.

        Raises:
            ValueError: ``role`` is invalid, or it is absent and ``default`` is not provided.

        >>> Vocabulary(["a"]).special_id("bos", default=-1)
        -1
        """
        role = (role if isinstance(role, Special) else Special(role)).role
        if role in self._roles:
            return self._roles[role]
        if isinstance(default, EllipsisType):
            raise ValueError(f"The vocabulary has no {role!r} token. Add it with `with_specials`.")
        return default

    @property
    def unk_id(self) -> int:
        """The id of the unknown token. Like the other id properties, it raises `ValueError` if absent."""
        return self.special_id("unk")

    @property
    def pad_id(self) -> int:
        """The id of the padding token."""
        return self.special_id("pad")

    @property
    def mask_id(self) -> int:
        """The id of the mask token."""
        return self.special_id("mask")

    @property
    def bos_id(self) -> int:
        """The id of the beginning-of-sequence token."""
        return self.special_id("bos")

    @property
    def eos_id(self) -> int:
        """The id of the end-of-sequence token."""
        return self.special_id("eos")

    @cached_property
    def sentinel_ids(self) -> tuple[int, ...]:
        """The ids of ``sentinel_0``, ``sentinel_1`` and so on, in that order."""
        sentinels = [role for role in self._roles if role.startswith("sentinel_")]
        return tuple(self._roles[role] for role in sorted(sentinels, key=lambda role: (len(role), role)))

    @cached_property
    def special_ids(self) -> tuple[int, ...]:
        """The distinct ids of the special tokens, in ascending order."""
        return tuple(sorted(self._specials))

    def encode(self, tokens: Any) -> Any:
        """Return the id of one token, or lists of ids with the nesting of ``tokens``.

        An out-of-vocabulary string gets `unk_id`.

        Raises:
            TypeError: A token is not a string, bytes or an integer.
            ValueError: A special token is absent, or a string is absent and there is no unknown token.
        """
        if not is_container(tokens):
            return self.encode([to_token(tokens)])[0]
        items = to_list(tokens)
        if not is_token_list(items):
            if any(map(is_container, items)):
                return list(map(self.encode, items))
            items = list(map(to_token, items))
        ids = list(map(self._ids.get, items))
        if None in ids:
            return [self._get_oov_id(token) if i is None else i for token, i in zip(items, ids, strict=True)]
        return ids

    def count_known(self, tokens: Iterable[str]) -> int:
        """Return how many items of the flat iterable ``tokens`` are in the vocabulary."""
        return sum(map(self._ids.__contains__, tokens))

    def lookup(self, strings: Any, default: int | None = None) -> NDArray[np.int32]:
        """Return the int32 id of each string, [len(strings)]. Each call makes one pass over the vocabulary.

        Args:
            strings: An Arrow array or a list of strings.
            default: The id of out-of-vocabulary strings and nulls. None selects `unk_id`.

        Raises:
            ValueError: A string is absent, and there is neither a ``default`` nor an unknown token.

        >>> Vocabulary(["a", "b"]).lookup(pa.array(["b", "z"]), default=-1).tolist()
        [1, -1]
        """
        strings = to_string_array(strings)
        table = self._non_special_spellings
        if len(strings) * 2 < len(self):  # probing costs less than hashing, so hash only the queries
            matched_ids = pc.indices_nonzero(pc.is_in(table, value_set=strings, skip_nulls=True))
            ids = matched_ids.take(pc.index_in(strings, value_set=table.take(matched_ids))).cast(pa.int64())
        else:
            ids = pc.index_in(strings, value_set=table, skip_nulls=True)
        if ids.null_count:
            first_unknown = strings[pc.index(ids.is_null(), True).as_py()].as_py()
            ids = ids.fill_null(self._get_oov_id(first_unknown) if default is None else default)
        return np.array(ids, np.int32)

    def decode(self, ids: Any) -> Any:
        """Return the token of one id, or lists of tokens with the nesting of a list, array or tensor.

        Raises:
            ValueError: An id is negative or not less than ``len(self)``.
        """
        if not is_container(ids):
            return self.decode([ids])[0]
        items = to_list(ids)
        if not items:
            return []
        if set(map(type, items)) != {int} and any(map(is_container, items)):
            return list(map(self.decode, items))
        for bound in (min(items), max(items)):
            if not 0 <= bound < len(self):
                raise ValueError(f"`ids` must be from 0 to {len(self) - 1}, got {bound}.")
        return list(map(self._tokens.__getitem__, items))

    def with_specials(self, specials: Iterable[Special]) -> Self:
        """Return a copy with the ``specials`` whose roles are missing appended. Existing ids are unchanged.

        >>> Vocabulary(["a"]).with_specials([Special("pad")]).pad_id
        1
        """
        missing = [special for special in dict.fromkeys(specials) if special.role not in self._roles]
        extended = object.__new__(type(self))
        extended._initialize(
            pa.concat_arrays([self._spellings, to_string_array(missing)]),
            None if self._counts is None else np.pad(self._counts, (0, len(missing))),
            self._roles | {special.role: index for index, special in enumerate(missing, len(self))},
        )
        return extended

    def replace(self, renames: Mapping[str, str]) -> Self:
        """Return a copy with all ``renames`` applied simultaneously. Existing ids are unchanged.

        Args:
            renames: ``{old: new}``. If ``old`` is absent, ``new`` is appended with a count of 0.

        Raises:
            ValueError: The result would contain a duplicate token.

        >>> vocab = Vocabulary(["[UNK]", "a", "b"])
        >>> vocab.replace({"[UNK]": Special("unk"), "a": "b", "b": "a"}).encode(["a", "z"])
        [2, 0]
        """
        tokens = list(self._tokens)
        for old, new in renames.items():
            if old in self:
                tokens[self.encode(old)] = new
            else:
                tokens.append(new)
        counts = None if self._counts is None else np.pad(self._counts, (0, len(tokens) - len(self)))
        roles = {
            role: index
            for role, index in self._roles.items()
            if Special(role) not in renames and isinstance(tokens[index], Special)
        }
        return type(self)(tokens, counts, roles=roles)

    def state(self) -> dict[str, Any]:
        """Return the vocabulary as plain values, for JSON or a ``weights_only`` checkpoint."""
        return {
            "version": _FORMAT_VERSION,
            "roles": [[role, index] for role, index in self._roles.items()],
            "tokens": serialization.serialize_strings(self._spellings),
            "counts": None if self._counts is None else serialization.serialize_integers(self._counts),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Restore a vocabulary from the result of `state`, or raise `ValueError` for another version."""
        if (version := state["version"]) != _FORMAT_VERSION:
            raise ValueError(f"`version` must be {_FORMAT_VERSION}, got {version!r}. Upgrade lit_seq.")
        counts = None if state["counts"] is None else serialization.deserialize_integers(state["counts"])
        vocab = object.__new__(cls)  # skip the duplicate check, which the saved tokens have passed
        vocab._initialize(serialization.deserialize_strings(state["tokens"]), counts, dict(state["roles"]))
        return vocab

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state` to ``path`` as JSON. An existing file is replaced atomically."""
        with open_atomic(Path(path)) as file:
            file.write(json.dumps(self.state(), ensure_ascii=False).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote, or raise `ValueError` if ``path`` contains anything else."""
        try:
            return cls.from_state(json.loads(Path(path).read_bytes()))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved Vocabulary, or is corrupt: {error}") from error

    def _get_oov_id(self, token: str) -> int:
        """Return the id of an out-of-vocabulary ``token``. A missing special token is an error."""
        if isinstance(token, Special):
            return self.special_id(token)
        if "unk" not in self._roles:
            raise ValueError(f"{token!r} is not in the vocabulary, which has no unknown token.")
        return self._roles["unk"]

    @cached_property
    def _non_special_spellings(self) -> pa.Array:
        """`spellings` with nulls at the special ids, so that no plain string matches a special token."""
        is_special = np.zeros(len(self), bool)
        is_special[list(self._specials)] = True
        return pc.if_else(is_special, None, self._spellings)

    @cached_property
    def _tokens(self) -> list[str]:
        tokens: list[str] = self._spellings.to_numpy(zero_copy_only=False).tolist()
        for index, special in self._specials.items():
            tokens[index] = special
        return tokens

    @cached_property
    def _ids(self) -> dict[str, int]:
        ids = dict(zip(self._tokens, count()))
        ids.update((Special(role), index) for role, index in self._roles.items())
        return ids


def validate_counts(counts: ArrayLike, size: int) -> Ints:
    """Return a read-only int64 copy of ``counts``, which must be ``size`` non-negative integers."""
    array = np.asarray(counts)
    if array.shape != (size,) or (size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(f"`counts` must be {size} non-negative integers, one per token, got {array!r}.")
    copy = array.astype(np.int64)
    copy.flags.writeable = False
    return copy
