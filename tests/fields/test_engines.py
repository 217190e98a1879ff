import json
import random
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from building import fit_fields, read_rows
from subword_cases import (
    BERT,
    GPT2,
    LLAMA3,
    ROBERTA,
    SMOL,
    T5,
    assert_matches_tokenizer,
    generate_edge_cases,
    tokenizers,
)

from lit_seq.build import Builder, encode_in_memory
from lit_seq.fields import EncodedChunk, Text
from lit_seq.fields.tokenization import engines, subwords
from lit_seq.fields.tokenization.verified_engine import encode_with_backend
from lit_seq.sources import PlainText, base

N, P, AddedToken = tokenizers.normalizers, tokenizers.pre_tokenizers, tokenizers.AddedToken
XLM_R, MODERN_BERT = "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
LOADERS = {"gigatoken": engines.load_gigatoken, "tokie": engines.load_tokie}

pytestmark = pytest.mark.filterwarnings("error:An accelerated encoding")


@pytest.fixture
def use_engine(monkeypatch):
    """Return a function that selects one engine for any input size, and returns the texts that it gets."""

    def select(load):
        if isinstance(load, str):
            pytest.importorskip(load)
            load = LOADERS[load]
        received = set()

        def load_recording(content):
            encode = load(content)
            return lambda strings: (encode(strings), received.update(strings.to_pylist()))[0]

        monkeypatch.setattr(subwords, "_MIN_ENGINE_BYTES", 0)
        for model in engines.ENGINES:
            monkeypatch.setitem(engines.ENGINES, model, [load_recording])
        return received

    return select


def assert_same_ids(tokenizer, texts):
    return assert_matches_tokenizer(tokenizer, texts, word_ids=False)


def train_byte_level(pre_tokenizer=None, normalizer=None, added=(), texts=None):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizer, tokenizers.decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizer or P.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=P.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts or generate_edge_cases(500, seed=1), trainer)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(list(added))
    return tokenizer


def create_qwen_pipeline():
    split = P.Split(tokenizers.Regex(LLAMA3.replace("{1,3}", "")), "isolated")
    return train_byte_level(
        P.Sequence([split, P.ByteLevel(add_prefix_space=False, use_regex=False)]), N.NFC()
    )


def create_llama2_pipeline():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = N.Sequence([N.Prepend("▁"), N.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = P.Metaspace(prepend_scheme="never")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(generate_edge_cases(500, seed=1), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    merges = list(map(tuple, model["merges"]))
    tokenizer.model = tokenizers.models.BPE(
        vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True
    )
    tokenizer.pre_tokenizer = None
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def create_faulty_loader(edit_texts=None, edit_tokenizer=None):
    """Return the loader of an engine that is ``tokenizers`` with a fault."""

    def load(content):
        backend = tokenizers.Tokenizer.from_str(content)
        if edit_tokenizer:
            edit_tokenizer(backend)
        return lambda strings: encode_with_backend(backend, list(map(edit_texts or str, strings.to_pylist())))

    return load


FAMILIES = [
    ("gigatoken", ROBERTA),
    ("gigatoken", create_qwen_pipeline),
    ("gigatoken", create_llama2_pipeline),
    ("tokie", SMOL),
    ("tokie", BERT),
    ("tokie", T5),
]
MORE_FAMILIES = [
    ("gigatoken", GPT2),
    ("gigatoken", MODERN_BERT),
    ("tokie", ROBERTA),
    ("tokie", MODERN_BERT),
    ("tokie", MULTILINGUAL_BERT),
    ("tokie", XLM_R),
]


@pytest.mark.parametrize(
    ("engine", "family"),
    [*FAMILIES, *(pytest.param(*each, marks=pytest.mark.slow) for each in MORE_FAMILIES)],
)
def test_engine_encodes_edge_cases_with_the_tokenizers_ids(use_engine, load_tokenizer, engine, family):
    received = use_engine(engine)
    texts = generate_edge_cases(2000) + [
        f"a{each * length}b" for each in " \n\t-=0" for length in range(1, 40)
    ]
    # The engines' Unicode tables differ for these, and SmolLM2 has no token for U+0004.
    texts += [f"a{each}b {each}'s" for each in "\x04\u061d\u088f\U000323b0\U000113c2"]
    assert_same_ids(family() if callable(family) else load_tokenizer(family), texts)
    assert len(received.intersection(texts)) > 0.8 * len(set(texts))


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "family"), FAMILIES)
def test_all_of_unicode_gets_the_tokenizers_ids(use_engine, load_tokenizer, engine, family):
    received = use_engine(engine)
    tokenizer = family() if callable(family) else load_tokenizer(family).backend_tokenizer
    adapter = assert_same_ids(tokenizer, ["a"]).tokenizer
    # The contexts differ from those of the probes. Unassigned and private code points get fewer.
    texts = [
        f"x{each}'ll"
        if unicodedata.category(each) in ("Cn", "Co")
        else f"{each}{each}'ll 中{each}文\n{each}7 e{each}\u0301,{each}</s>"
        for each in map(chr, chain(range(0xD800), range(0xE000, 0x110000)))
    ]
    engine_count = 0
    for start in range(0, len(texts), 50_000):
        batch = texts[start : start + 50_000]
        actual = adapter.encode_texts(pa.array(batch, pa.large_string()))
        expected = [each.ids for each in tokenizer.encode_batch_fast(batch, add_special_tokens=False)]
        assert pa.LargeListArray.from_arrays(actual.offsets, actual.values).to_pylist() == expected
        engine_count += len(received.intersection(batch))
        received.clear()
    assert engine_count > 250_000


@pytest.mark.parametrize("engine", LOADERS)
@pytest.mark.parametrize(
    "token",
    [
        AddedToken("the", single_word=True),
        AddedToken("<mask>", lstrip=True),
        AddedToken("[SEP]", rstrip=True),
        AddedToken("a<", normalized=True),
        AddedToken("  ", normalized=True),
    ],
    ids=str,
)
def test_added_token_options_are_respected(use_engine, engine, token):
    received, texts = use_engine(engine), generate_edge_cases(1000)
    assert_same_ids(train_byte_level(added=[token]), [*texts, "a</s>"])
    assert len(received.intersection(texts)) > 0.7 * len(set(texts))


@pytest.mark.parametrize("engine", LOADERS)
def test_split_special_tokens_are_plain_text(use_engine, engine):
    received, tokenizer = use_engine(engine), train_byte_level()
    tokenizer.encode_special_tokens = True
    assert_same_ids(tokenizer, ["plain", "one</s>two"])
    assert received & {"plain", "one</s>two"} == {"plain"}


@pytest.mark.parametrize("engine", LOADERS)
def test_pairs_and_chats_equal_those_without_an_engine(use_engine, monkeypatch, engine):
    tokenizer, texts = train_byte_level(), generate_edge_cases(200)
    records = [
        {"a": a, "b": b, "chat": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b in zip(texts, reversed(texts), strict=True)
    ]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    records = [each for each in records if "</s>" not in each["a"] + each["b"]]
    fields = {
        "pair": Text(tokenizer=tokenizer, column=["a", "b"], max_length=12, overflow="truncate"),
        "prompt": Text(tokenizer=tokenizer, column="a", answer="b"),
        "chat": Text(tokenizer=tokenizer, chat={"template": template}),
    }

    def build_rows(cache_dir):
        monkeypatch.setenv("LIT_SEQ_CACHE", cache_dir)
        store = fit_fields(fields, records)[1]
        layers = [(name, layer) for name in fields for layer in (None, *store.columns[name].layers)]
        return store.key, {key: read_rows(store, *key) for key in layers}

    expected, received = build_rows("reference"), use_engine(engine)
    assert build_rows("engine") == expected
    assert ("chat", "scored") in expected[1]
    assert sum(text.startswith("user: ") for text in received) >= len(records) // 2


@pytest.mark.parametrize("engine", [None, "tokie"])
def test_unigram_breaks_ties_as_the_tokenizer_does(use_engine, engine):
    received = use_engine(engine) if engine else None
    for seed in range(8):
        rng = random.Random(seed)
        pieces = {*"▁ab", *("".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(40))}
        scores = [("<unk>", 0.0), *((piece, -3 - 9 * rng.random()) for piece in sorted(pieces))]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=0))
        tokenizer.pre_tokenizer = P.Sequence([P.WhitespaceSplit(), P.Metaspace()])
        tokenizer.add_tokens(["<new>"])
        tokenizer.enable_truncation(1000)
        texts = ["".join(rng.choice("abc?") * rng.randint(1, 6) for _ in range(3)) for _ in range(300)]
        assert_same_ids(tokenizer, [*texts, "a<new>"])
        assert not engine or received.issuperset(texts)


def test_character_that_an_engine_misreads_goes_to_the_tokenizer(use_engine):
    received = use_engine(create_faulty_loader(lambda text: text.replace("\u2603", "?").replace("~", "")))
    assert_same_ids(train_byte_level(), ["a \u2603", "a \u2604", "a ~", *["filler"] * 50, "\u2603"])
    assert received & {"a \u2603", "a \u2604", "a ~"} == {"a \u2604"}


def test_misclassified_character_is_found_although_no_merge_shows_it_in_a_probe(use_engine):
    def isolate_character(backend):
        backend.pre_tokenizer = P.Sequence([P.Split("文", "isolated"), backend.pre_tokenizer])

    received = use_engine(create_faulty_loader(edit_tokenizer=isolate_character))
    assert_same_ids(train_byte_level(texts=["中文"] * 9), [*["中"] * 50, "中文"])
    assert "中" in received


def test_engine_with_another_split_pattern_is_skipped(use_engine):
    received = use_engine(create_faulty_loader(lambda text: text.replace("\n\n", "\n")))
    assert_same_ids(train_byte_level(), ["plain", "a\n\nb"])
    assert "plain" not in received


UNSAMPLED_TEXT = "a " * 150 + "unforeseen"


def test_difference_that_no_probe_finds_discards_earlier_chunks(use_engine, monkeypatch):
    use_engine(create_faulty_loader(lambda text: text.replace("unforeseen", "")))
    monkeypatch.setattr(base, "CHUNK_BYTES", 2)
    Path("a.txt").write_text(f"{UNSAMPLED_TEXT}\n" * 80 + "unforeseen\n")
    tokenizer = train_byte_level()
    encoders, _ = Builder({"text": Text(tokenizer=tokenizer)}).fit([])
    with pytest.warns(UserWarning, match=r"\['unforeseen'\] differs from the tokenizer's"):
        store = encode_in_memory(PlainText("a.txt"), encoders)
    assert read_rows(store)[::80] == [tokenizer.encode(text).ids for text in (UNSAMPLED_TEXT, "unforeseen")]


def test_difference_that_no_probe_finds_discards_cached_shards(use_engine):
    received = use_engine(create_faulty_loader(lambda text: text.replace("unforeseen", "")))
    tokenizer, texts = train_byte_level(), [UNSAMPLED_TEXT, "unforeseen", "another text"]

    def append_file(index):
        Path(f"{index}.txt").write_text(texts[index])
        return read_rows(fit_fields({"text": Text(tokenizer=tokenizer)}, "*.txt")[1])

    expected = [encoding.ids for encoding in tokenizer.encode_batch(texts)]
    assert append_file(0) != expected[:1]
    with pytest.warns(UserWarning, match=r"\['unforeseen'\] differs from the tokenizer's"):
        assert append_file(1) == expected[:2]
    received.clear()
    assert append_file(2) == expected
    assert not received


def test_text_on_which_an_engine_panics_goes_to_the_tokenizer(use_engine):
    def panic_on_word(text):
        if text == "unforeseen":
            raise BaseException("panic")
        return text

    use_engine(create_faulty_loader(panic_on_word))
    assert_same_ids(train_byte_level(), ["a", "unforeseen"])


def test_missing_engines_are_skipped(monkeypatch):
    monkeypatch.setattr(subwords, "_MIN_ENGINE_BYTES", 0)
    for name in LOADERS:
        monkeypatch.setitem(sys.modules, name, None)
    assert_same_ids(train_byte_level(), generate_edge_cases(100))


def test_large_corpus_uses_an_engine_by_default(monkeypatch):
    pytest.importorskip("gigatoken")
    monkeypatch.delattr(subwords.SubwordTokenizer, "_encode_without_engine")
    assert_same_ids(train_byte_level(), ["It's the 2024 " * 40_000])


def test_threads_share_one_gigatoken_instance(monkeypatch):
    gigatoken, tokenizer, loaded = pytest.importorskip("gigatoken"), train_byte_level(), []
    from_json = gigatoken.Tokenizer.from_json
    monkeypatch.setattr(
        gigatoken.Tokenizer, "from_json", lambda content: loaded.append(1) or from_json(content)
    )
    encode, texts = engines.create_engine(engines.load_gigatoken, tokenizer.to_str()), ["It's 2024", "中 a"]
    expected = encode_with_backend(tokenizer, texts).values
    counts = [1, 200_000, 1000, 150_000, 2, 3]  # gigatoken divides a large input among its own threads
    with ThreadPoolExecutor(len(counts)) as executor:
        chunks = executor.map(encode, [pa.array(texts * count, pa.large_string()) for count in counts])
        for count, chunk in zip(counts, chunks, strict=True):
            assert np.array_equal(chunk.values, np.tile(expected, count))
    assert len(loaded) == 1


def test_pool_grows_with_concurrent_calls_and_reloads_full_instances(monkeypatch):
    barrier, loaded = threading.Barrier(3, timeout=30), []

    def load(content):
        loaded.append(content)

        def encode(strings):
            if strings[0].as_py() == "wait":
                barrier.wait()
            return EncodedChunk(np.asarray(pc.utf8_length(strings)))

        return encode

    pool = engines.EnginePool(load, "{}")
    with ThreadPoolExecutor(3) as executor:
        assert [each.values[0] for each in executor.map(pool, [pa.array(["wait"])] * 3)] == [4] * 3
    pool(pa.array(["a"]))
    assert len(loaded) == 3
    monkeypatch.setattr(engines, "_MAX_BYTES_PER_THREAD", 1)
    pool(pa.array(["a"]))
    assert len(loaded) == 4
