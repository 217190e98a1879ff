import copy
import json
import pickle
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_seq.vocab import (
    BOS,
    BYTE_END,
    BYTE_SPACE,
    BYTE_START,
    EOS,
    LIST_END,
    LIST_START,
    MASK,
    PAD,
    UNK,
    Special,
    UnknownStats,
    Vocabulary,
    VocabularyBuilder,
    build_vocabulary,
    special_tokens,
    unknown_stats,
)


@pytest.fixture
def vocab():
    return Vocabulary([UNK, PAD, "b", "a", "c"], [0, 0, 3, 2, 1])


def test_special_token_prints_as_text_but_never_equals_it():
    assert "".join([BYTE_START, BYTE_SPACE, BYTE_END]) == "^ #"
    for left, right in [(PAD, "<pad>"), ("<pad>", PAD), (PAD, Special("unk", "<pad>"))]:
        assert (left == right, left != right) == (False, True)
    assert (Special("pad", "[PAD]") == PAD, Special("pad", "[PAD]") != PAD) == (True, False)
    assert pickle.loads(pickle.dumps(PAD)) == copy.deepcopy(PAD) == PAD


def test_string_with_special_spelling_gets_different_id(vocab):
    assert vocab.encode(["<pad>", PAD]) == [0, 1]
    assert vocab.lookup(pa.array(["<pad>", "a"])).tolist() == [0, 3]
    extended = VocabularyBuilder().add(["<pad>"]).build()
    assert extended.encode(["<pad>", PAD]) == [2, 1]
    assert extended.lookup(pa.array(["<pad>"])).tolist() == [2]


def test_special_ids_do_not_depend_on_corpus():
    specials = special_tokens(eos=True)
    assert list(VocabularyBuilder().add(["b", "a"]).build(specials=specials)) == [UNK, PAD, EOS, "a", "b"]
    assert VocabularyBuilder().build(specials=specials).eos_id == 2
    all_specials = special_tokens(bos=True, eos=True, lists=True, mask=True)
    assert all_specials == (UNK, PAD, BOS, EOS, LIST_START, LIST_END, MASK)


def test_specials_mapping_sets_ids_and_spellings():
    built = build_vocabulary(["a", "b"], [1, 5], specials={UNK: 3, Special("pad", "_"): 0, EOS: 2})
    assert list(built) == [PAD, "b", EOS, UNK, "a"]
    assert built.counts.tolist() == [0, 5, 0, 0, 1]
    assert str(built.decode(0)) == "_"


def test_sentinel_ids_are_in_numeric_order():
    built = Vocabulary([Special(f"sentinel_{n}") for n in reversed(range(12))])
    assert built.sentinel_ids == tuple(range(11, -1, -1))


def test_multiple_roles_can_share_one_id():
    shared = Vocabulary(pa.array(["a", "<|end|>", "b"]), roles={"eos": 1, "pad": 1})
    assert (shared.eos_id, shared.pad_id, shared.special_ids) == (1, 1, (1,))
    assert shared.encode([PAD, EOS]) == [1, 1]
    assert "<|end|>" not in shared
    assert shared.replace({"a": "z"}).roles == {"eos": 1, "pad": 1}
    assert shared.replace({PAD: MASK}).roles == {"eos": 1, "mask": 1}


def test_special_id_returns_default_for_absent_role_even_if_none(vocab):
    assert vocab.special_id("bos", -1) == -1
    assert vocab.special_id(BOS, default=None) is None
    assert vocab.special_id("pad", None) == 1


def test_mutating_inputs_does_not_change_vocabulary():
    tokens, counts = ["a"], np.array([1])
    constructed, builder = Vocabulary(tokens, counts), VocabularyBuilder().add("a")
    built = builder.build(specials=())
    tokens.append("b")
    counts[0] = 9
    builder.add(["a", "b"])
    for result in (constructed, built):
        assert (list(result), result.counts.tolist()) == (["a"], [1])


def test_encode_and_decode_preserve_nesting(vocab):
    assert vocab.encode([["a", "z"], ["b"], []]) == [[3, 0], [2], []]
    assert vocab.encode(iter(["a", ("c", "b")])) == [3, [4, 2]]
    assert vocab.encode(np.array(["c", "a"])) == [4, 3]
    assert (vocab.encode("a"), vocab.decode(3), len(vocab)) == (3, "a", 5)
    for ids in (
        [[3, 1]],
        np.array([[3, 1]], np.uint16),
        torch.tensor([[3, 1]]),
        [list(torch.tensor([3, 1]))],
    ):
        assert vocab.decode(ids) == [["a", PAD]]


def test_builder_counts_tensors_by_value_and_bytes_as_one_token():
    builder = VocabularyBuilder().add(torch.tensor([5, 5, 5])).add(list(torch.tensor([5]))).add([b"ab"])
    assert builder.counts == {"5": 4, "ab": 1}
    assert builder.build().encode([torch.tensor([5, 6]), [b"ab"]]) == [[2, 0], [3]]


def test_lookup_accepts_chunks_slices_and_nulls(vocab):
    assert vocab.lookup(["<pad>", None, "a"] * 2, default=-1).tolist() == [-1, -1, 3] * 2
    assert vocab.lookup(pa.chunked_array([["c"], ["z", "a"]])[1:]).tolist() == [0, 3]
    assert vocab.lookup(pa.array([None, "b"]), default=-1).tolist() == [-1, 2]
    assert vocab.lookup(pa.array(["c", "c"]).dictionary_encode()).tolist() == [4, 4]
    assert vocab.lookup([]).tolist() == []


def test_lookup_of_few_strings_in_large_vocabulary_returns_ids():
    large = Vocabulary([UNK, PAD, *map(str, range(2, 500))])
    ids = large.lookup(["499", "<pad>", "2", None, "499", "z"], default=-1)
    assert ids.tolist() == [499, -1, 2, -1, 499, -1]


def test_unknown_stats_accepts_generators_and_accumulates(vocab):
    assert unknown_stats(vocab, [["a", "z"], ["b"]]) == UnknownStats(1, 3, 0)
    stats = unknown_stats(vocab, (iter(text) for text in ["zzza", "zzzza", "zzz", "zzzz"]))
    assert stats == UnknownStats(14, 16, 2)
    assert (stats + UnknownStats(1, 4, 1), stats.rate) == (UnknownStats(15, 20, 3), 0.875)


def test_replace_renames_swaps_and_appends(vocab):
    assert list(Vocabulary(["[UNK]", "a"]).replace({"[UNK]": UNK})) == [UNK, "a"]
    changed = vocab.replace({"a": "b", "b": "a", "absent": MASK})
    assert changed.encode(["a", "b", MASK]) == [2, 3, 5]
    assert changed.counts.tolist() == [0, 0, 3, 2, 1, 0]
    assert list(Vocabulary(["a"]).replace({"x": "y"})) == ["a", "y"]
    assert vocab.encode(["a", "b"]) == [3, 2]


def test_special_tokens_do_not_count_toward_max_size():
    builder = VocabularyBuilder().add([[PAD] * 9, list("abbccc")])
    assert list(builder.build(max_size=2)) == [UNK, PAD, "c", "b"]


@given(st.lists(st.text("abé\U0001f600\uffff", max_size=2)), st.integers(0, 3), st.none() | st.integers(0, 9))
def test_tokens_are_ordered_by_descending_count_then_code_point(tokens, min_count, max_size):
    counts = Counter(tokens)
    expected = sorted((t for t in counts if counts[t] >= min_count), key=lambda t: (-counts[t], t))[:max_size]
    built = VocabularyBuilder().add(tokens[::-1]).build(min_count=min_count, max_size=max_size)
    assert list(built) == [UNK, PAD, *expected]
    assert built.counts.tolist() == [0, 0, *map(counts.get, expected)]
    ids = [expected.index(token) + 2 if token in expected else 0 for token in tokens]
    assert built.encode(tokens) == built.lookup(tokens).tolist() == ids


@pytest.mark.parametrize("counts", [None, [0, 2**40, 1, 2, 3, 4]])
def test_serialization_preserves_tokens_roles_and_counts(counts):
    tokens = [Special("eos", "<e>"), "<e>", "", "\n\0", "\ufeff中", "x" * 70_000]
    original = Vocabulary(tokens, counts, roles={"pad": 0})
    original.save("vocab.json")
    torch.save(original.state(), "state.pt")
    for loaded in (
        Vocabulary.load("vocab.json"),
        Vocabulary.from_state(torch.load("state.pt", weights_only=True)),
        Vocabulary.from_state(json.loads(json.dumps(original.state(), sort_keys=True))),
        pickle.loads(pickle.dumps(original)),
    ):
        assert loaded == original
        assert (list(loaded), loaded.pad_id, str(loaded.decode(0))) == (tokens, 0, "<e>")
        assert (None if loaded.counts is None else loaded.counts.tolist()) == counts


def test_sliced_and_empty_arrays_round_trip():
    for tokens in (pa.array(["xx", "a", "bc"], pa.large_string())[1:], pa.array([], pa.string())):
        assert list(Vocabulary.from_state(Vocabulary(tokens).state())) == tokens.to_pylist()


def test_version_1_state_loads_with_same_fingerprint():
    state = {
        "version": 1,
        "roles": [["unk", 0]],
        "tokens": {"text": "?aé", "sizes": {"dtype": "|u1", "base64": "AQEC"}},
        "counts": {"dtype": "<u2", "base64": "AAAAAQEA"},
    }
    loaded = Vocabulary.from_state(state)
    assert (list(loaded), loaded.counts.tolist()) == ([UNK, "a", "é"], [0, 256, 1])
    assert loaded.fingerprint.startswith("2e3763d0ab08c159")
    with pytest.raises(ValueError, match=r"`version` must be 1, got 2\. Upgrade"):
        Vocabulary.from_state(state | {"version": 2})


def test_fingerprint_depends_on_ids_but_not_counts():
    tables = [["ab", "c"], ["a", "bc"], ["c", "ab"], [Special("unk", "ab"), "c"], [Special("pad", "ab"), "c"]]
    assert len({Vocabulary(tokens).fingerprint for tokens in tables}) == len(tables)
    assert Vocabulary(["a"], [1]) == Vocabulary(["a"], [2]) != Vocabulary(["b"], [2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: Vocabulary(["a", "b", "a"]), ValueError, "duplicate of 'a'"),
        (lambda v: Vocabulary([PAD, Special("pad", "_")]), ValueError, "duplicate of Special"),
        (lambda v: Vocabulary({"b": 1, "a": 0}), TypeError, "in id order, got a dict"),
        (lambda v: Vocabulary(["a"], [1, 2]), ValueError, "`counts` must be 1 non-negative"),
        (lambda v: Vocabulary(["a"], roles={"pad": 1}), ValueError, "from 0 to 0, got 1"),
        (lambda v: v.decode([2, -1]), ValueError, "from 0 to 4, got -1"),
        (lambda v: v.decode(5), ValueError, "from 0 to 4, got 5"),
        (lambda v: v.encode([1.5]), TypeError, "got 1.5"),
        (lambda v: v.encode(["a", BOS]), ValueError, "no 'bos' token"),
        (lambda v: v.mask_id, ValueError, "no 'mask' token"),
        (lambda v: v.special_id("padding", None), ValueError, "got 'padding'"),
        (lambda v: v.replace({"a": "b"}), ValueError, "duplicate of 'b'"),
        (lambda v: Vocabulary(["a"]).encode(["a", "z"]), ValueError, "'z' is not in the vocabulary"),
        (lambda v: Vocabulary(["a"]).lookup(["a", "z"]), ValueError, "'z' is not in the vocabulary"),
        (lambda v: build_vocabulary([], [], specials={UNK: 0, PAD: 0}), ValueError, "distinct ids"),
        (lambda v: build_vocabulary([], [], specials=[PAD, PAD]), ValueError, "distinct roles"),
        (lambda v: build_vocabulary(["a"], [1], specials={UNK: 2}), ValueError, "from 0 to 1, got 2"),
        (lambda v: build_vocabulary([], [], specials=["<pad>"]), TypeError, "Special tokens"),
        (lambda v: build_vocabulary([], [], max_size=-1), ValueError, "`max_size` .* got -1"),
        (lambda v: VocabularyBuilder().add({"a": 5}), TypeError, "counts.update"),
        (lambda v: unknown_stats(v, ["a b"]), TypeError, "Tokenize the text"),
    ],
)
def test_invalid_argument_raises_with_name_and_value(vocab, call, error, message):
    with pytest.raises(error, match=message):
        call(vocab)


@given(
    st.dictionaries(
        st.text("ab\0é中", max_size=3).map("stem中".__add__) | st.text(max_size=3), st.integers(1, 3)
    )
)
def test_ties_with_long_common_prefix_are_in_code_point_order(counts):
    with mock.patch("lit_seq.vocab.builder._SLICE_SIZE", 3):
        vocab = build_vocabulary(list(counts), list(counts.values()), specials=())
    assert list(vocab) == sorted(counts, key=lambda token: (-counts[token], token))
