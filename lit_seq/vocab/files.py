"""Read the vocabulary files of other tools, preserving their ids."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Literal

from lit_seq.core.validation import check_choice, check_integer
from lit_seq.vocab.embeddings import read_vector_rows
from lit_seq.vocab.line_reader import is_utf8, read_numbered_lines
from lit_seq.vocab.special import BOS, EOS, PAD, UNK, Special
from lit_seq.vocab.vocabulary import Vocabulary

type Format = Literal["fairseq", "bert", "vectors", "saved"]

_BERT_ROLES = {"[UNK]": "unk", "[PAD]": "pad", "[CLS]": "bos", "[SEP]": "eos", "[MASK]": "mask"}
_OVERWRITE_FLAG = " #fairseq:overwrite"


def read_vocabulary(
    path: str | os.PathLike[str], format: Format | None = None, *, specials: Iterable[Special] = (UNK, PAD)
) -> Vocabulary:
    r"""Read a vocabulary in which every token has the id that the file's own tool assigns.

    Args:
        path: A UTF-8 file, which may be compressed.
        format: ``"fairseq"`` for ``token count`` lines after four implicit special tokens; ``"bert"`` for
            one token per line; ``"vectors"`` for GloVe, word2vec or fastText text; ``"saved"`` for the
            output of `Vocabulary.save`. By default it is detected from the first two lines.
        specials: Special tokens to append if the file has no token with their role.

    Raises:
        ValueError: The file is empty or malformed.

    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> path = Path(directory.name, "dict.txt")
    >>> _ = path.write_text("the 9\ncat 3\n")
    >>> print(*read_vocabulary(path))
    <s> <pad> </s> <unk> the cat
    >>> directory.cleanup()
    """
    readers = {"fairseq": _read_fairseq, "bert": _read_bert, "vectors": _read_vectors}
    check_choice("format", format, (*readers, "saved", None))
    read = readers.get(format or _detect_format(Path(path)), Vocabulary.load)
    return read(Path(path)).with_specials(specials)


def read_tokens(
    path: str | os.PathLike[str],
    *,
    delimiter: str = " ",
    header: bool = False,
    lowercase: bool = False,
    limit: int | None = None,
) -> list[str]:
    r"""Return the distinct first fields of a file's lines, in file order.

    Args:
        path: A UTF-8 file, which may be compressed.
        delimiter: The string that ends the first field.
        header: Whether to skip the first line.
        lowercase: Whether to lowercase the tokens before removing duplicates.
        limit: The maximum number of tokens to return.

    >>> from tempfile import TemporaryDirectory
    >>> directory = TemporaryDirectory()
    >>> path = Path(directory.name, "words.txt")
    >>> _ = path.write_text("word count\nThe 9\nthe 5\ncat 3\ndog 1\n")
    >>> read_tokens(path, header=True, lowercase=True, limit=2)
    ['the', 'cat']
    >>> directory.cleanup()
    """
    if not delimiter:
        raise ValueError(f"`delimiter` must be a non-empty string, got {delimiter!r}.")
    check_integer("limit", limit, 0, optional=True)
    tokens: dict[str, None] = {}
    for _, line in islice(read_numbered_lines(path), int(header), None):
        if len(tokens) == limit:
            break
        if token := line.partition(delimiter)[0]:
            tokens[token.lower() if lowercase else token] = None
    return list(tokens)


def _detect_format(path: Path) -> Format:
    first_lines = [line for _, line in islice(read_numbered_lines(path, strict=False), 2)]
    if not first_lines:
        raise ValueError(f"{path} contains no tokens.")
    if first_lines[0].startswith('{"version":'):
        return "saved"
    if first_lines[0].rstrip(" ") == "{" or first_lines[0].startswith('{"'):
        raise ValueError(f"{path} is JSON that `Vocabulary.save` did not write. Load it as a tokenizer.")
    # The first line may be a header.
    fields = first_lines[-1].rstrip(" ").removesuffix(_OVERWRITE_FLAG).split(" ")
    if len(fields) == 1:
        return "bert"
    return "fairseq" if len(fields) == 2 and fields[1].isdecimal() else "vectors"


def _add_unique_token(line_by_token: dict[str, int], token: str, path: Path, line_number: int) -> None:
    if (first_line := line_by_token.setdefault(token, line_number)) != line_number:
        raise ValueError(f"{path}, line {line_number}: {token!r} duplicates line {first_line}. Remove one.")


def _read_fairseq(path: Path) -> Vocabulary:
    line_by_token: dict[str, int] = {}
    counts = [0] * 4
    for line_number, line in read_numbered_lines(path):
        token, _, count = line.rstrip(" ").removesuffix(_OVERWRITE_FLAG).rpartition(" ")
        if not token or not count.isdecimal():
            raise ValueError(
                f"{path}, line {line_number}: expected a token, a space and a count, got {line[:80]!r}."
            )
        _add_unique_token(line_by_token, token, path, line_number)
        counts.append(int(count))
    return Vocabulary([BOS, PAD, EOS, UNK, *line_by_token], counts)


def _read_bert(path: Path) -> Vocabulary:
    line_by_token: dict[str, int] = {}
    for line_number, line in read_numbered_lines(path, keep_single_space=True):  # a token of character models
        if line_number != len(line_by_token) + 1:
            raise ValueError(
                f"{path}, line {len(line_by_token) + 1}: an empty line makes the later ids ambiguous. "
                "Remove it, or write a placeholder token there."
            )
        if "\t" in line[1:] or " " in line.strip(" "):
            raise ValueError(
                f"{path}, line {line_number}: expected one token, got {line[:80]!r}. "
                "Use `read_tokens` to read the first field of each line."
            )
        _add_unique_token(line_by_token, line.strip(" ") or line, path, line_number)
    roles = {role: line_by_token[text] - 1 for text, role in _BERT_ROLES.items() if text in line_by_token}
    return Vocabulary(list(line_by_token), roles=roles)


def _read_vectors(path: Path) -> Vocabulary:
    tokens: dict[str, None] = {}
    placeholder_count = 0
    for _, token, _ in read_vector_rows(path):
        # Published files have duplicate and truncated tokens. A placeholder preserves the later ids.
        if token in tokens or not is_utf8(token):
            token = Special(f"extra_{placeholder_count}", token.encode(errors="replace").decode())
            placeholder_count += 1
        tokens[token] = None
    return Vocabulary(list(tokens))
