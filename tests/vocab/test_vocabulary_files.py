import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_seq.vocab import (
    BOS,
    EOS,
    MASK,
    PAD,
    UNK,
    Special,
    Vocabulary,
    read_embeddings,
    read_tokens,
    read_vocabulary,
)

FORMATS = {
    "fairseq": ("the 9\n# 3\n\u2028 1 #fairseq:overwrite\n", [BOS, PAD, EOS, UNK, "the", "#", "\u2028"]),
    "bert": ("[PAD]\nthe\n[UNK]\n \n\u3000\n\x85\n", [PAD, "the", UNK, " ", "\u3000", "\x85"]),
    "glove": ("the 1 2\n. . . 3 4\n\xa0 5 6\n", ["the", ". . .", "\xa0", UNK, PAD]),
    "word2vec": ("2 2\n</s> 1 2 \n7 3 4 \n", ["</s>", "7", UNK, PAD]),
}
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": lambda text: text[:-1],
    "empty rows at the end": lambda text: text + "\n   \n",
    "carriage returns": lambda text: text.replace("\n", "\r"),
}


def write_file(text, name="file"):
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", FORMATS)
def test_ids_do_not_depend_on_line_endings_or_bom(name, variant):
    text, tokens = FORMATS[name]
    assert list(read_vocabulary(write_file(TEXT_VARIANTS[variant](text)))) == tokens


def test_read_vocabulary_accepts_compressed_and_saved_files():
    Path("dict.txt.gz").write_bytes(gzip.compress(b"a 2\n\nb 1\n"))
    vocab = read_vocabulary("dict.txt.gz", specials=[PAD, MASK])
    assert (vocab.pad_id, vocab.mask_id, vocab.counts.tolist()) == (1, 6, [0, 0, 0, 0, 2, 1, 0])
    vocab.save("saved.json")
    assert read_vocabulary("saved.json") == vocab


def test_duplicate_vector_does_not_shift_later_ids():
    vocab = read_vocabulary(write_file("a 1 2\na 3 4\nb 5 6\n"))
    assert vocab.encode(["a", "b"]) == [0, 2]
    assert read_embeddings("file", vocab)[0][[0, 2]].tolist() == [[1, 2], [5, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no tokens"),
        ("word count\nthe 9\n", "line 1: expected a token, a space and a count"),
        ("a 2\nb 1\na 1\n", "line 3: 'a' duplicates line 1"),
        ("a\n\nb\n", "line 2: an empty line"),
        ("a\t2\nb\t1\n", "line 1: expected one token"),
        ("a 1 2\nb 1 2\nc 1\n", "line 3: expected a token and 2 numbers"),
        ("a 1 2\nb 1 2 3\n", "line 2: expected a token and 2 numbers"),
        ("my own vectors\nb 1 2\n", "line 1: expected a token and 2 numbers"),
        ("3 2\na 1 2\nb 1 2\n", "expected 3 vectors, got 2"),
        ('{"a": 0, "b": 1}', "Load it as a tokenizer"),
        ('{"version": 1, "tok', "not a saved Vocabulary"),
    ],
)
def test_malformed_file_raises_with_path_and_line(text, message):
    with pytest.raises(ValueError, match=f"^file.*{message}"):
        read_vocabulary(write_file(text))


def test_non_utf8_or_missing_file_raises_with_path():
    Path("latin").write_bytes(b"a\n\xe9\n")
    with pytest.raises(ValueError, match="latin, line 2: not UTF-8"):
        read_vocabulary("latin")
    with pytest.raises(FileNotFoundError, match="absent"):
        read_vocabulary("absent")


def test_read_tokens_preserves_file_order_and_unicode_spaces():
    path = write_file("word count\nThe 9\nthe 5\ncat 3\n\n\u3000 2\nant 1\n")
    assert read_tokens(path, header=True, lowercase=True, limit=2) == ["the", "cat"]
    assert read_tokens(path, header=True) == ["The", "the", "cat", "\u3000", "ant"]
    assert read_tokens(write_file("new york\t3\n"), delimiter="\t") == ["new york"]
    assert read_tokens(write_file(""), header=True) == []


def test_read_embeddings_aligns_to_vocabulary_and_samples_missing_rows():
    path = write_file("3 2\nb 1 2\n</s> 5 6\na -3e-1 4\n")
    vocab = Vocabulary([PAD, EOS, "a", "z", "b"])
    matrix, found = read_embeddings(path, vocab)
    torch.testing.assert_close(matrix, torch.tensor([[0, 0], [5, 6], [-0.3, 4], [0, 0], [1, 2]]))
    assert found.tolist() == [False, True, True, False, True]
    sampled, resampled = (
        read_embeddings(path, vocab, generator=torch.Generator().manual_seed(0))[0] for _ in "ab"
    )
    assert (sampled != matrix).any(1).tolist() == [False, False, False, True, False]
    assert torch.equal(sampled, resampled)
    with pytest.raises(ValueError, match="file, line 2: a vector must be numeric"):
        read_embeddings(write_file("a 1 2\nb 1,5 2\n"), vocab)


def test_real_fairseq_and_bert_files_keep_their_ids(corpora):
    path = corpora / "vocab-fairseq/dict.txt"
    words = [line.split(" ")[0] for line in path.read_text("utf-8").split("\n")[:-1]]
    assert read_vocabulary(path).encode(words) == list(range(4, 42_384))
    bert = read_vocabulary(corpora / "vocab-bert/vocab.txt")
    assert bert.roles == {"pad": 0, "unk": 100, "bos": 101, "eos": 102, "mask": 103}
    assert (len(bert), sum(token.startswith("##") for token in bert)) == (30_522, 5828)
    assert bert.decode([1996, 101]) == ["the", Special("bos")]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("test_glove.txt", (76, 50)), ("word2vec_pre_kv_c", (1750, 10)), ("crime-and-punishment.vec", (291, 5))],
)
def test_real_vector_files_match_naive_parser(corpora, name, shape):
    path = corpora / "vocab-vectors" / name
    rows = [line.split() for line in path.read_text("utf-8").splitlines()][-shape[0] :]
    vocab = read_vocabulary(path, specials=())
    matrix, found = read_embeddings(path, vocab)
    assert (list(vocab), matrix.shape, bool(found.all())) == ([row[0] for row in rows], shape, True)
    np.testing.assert_allclose(matrix, np.array([row[1:] for row in rows], float), rtol=1e-6)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_vector_file_with_one_truncated_token_loads(index):
    rows = [b"the 1 2\n", b"cat 3 4\n"]
    rows.insert(index, "中".encode()[:2] + b" 5 6\n")
    Path("a.vec").write_bytes(b"3 2\n" + b"".join(rows))
    assert read_embeddings("a.vec", Vocabulary(["cat", "the"]))[0].tolist() == [[3, 4], [1, 2]]
    assert read_vocabulary("a.vec").encode(["the", "cat"]) == [row for row in range(3) if row != index]


@pytest.mark.parametrize(("text", "token"), [("a 1 2\ncafé 3 4\n", "café"), ("a 1 2\né 3 4\nü 5 6\n", "a")])
def test_latin_1_vector_file_raises_with_line(text, token):
    Path("a.vec").write_text(text, "latin-1")
    with pytest.raises(ValueError, match="line 2: not UTF-8"):
        read_embeddings("a.vec", Vocabulary([token]))
