import json
from copy import deepcopy
from pathlib import Path

import pytest
from building import create_source, encode_split, fit_fields, read_rows
from subword_cases import (
    BERT,
    GPT2,
    LLAMA3,
    ROBERTA,
    SMOL,
    T5,
    assert_matches_tokenizer,
    generate_edge_cases,
    train_tokenizer,
)

from lit_seq.build import Builder, encode_in_memory
from lit_seq.fields import FieldEncoders, Text
from lit_seq.fields.tokenization import subwords, word_cache
from lit_seq.fields.tokenization.split_points import SplitRules, infer_split_rules
from lit_seq.sources import Records, as_source

tokenizers = pytest.importorskip("tokenizers")
N, P = tokenizers.normalizers, tokenizers.pre_tokenizers

pytestmark = pytest.mark.filterwarnings("error:An accelerated encoding")


@pytest.fixture(autouse=True)
def _cache_words_of_any_input(monkeypatch):
    monkeypatch.setattr(subwords, "_MIN_WORD_CACHE_BYTES", 0)


@pytest.mark.parametrize("name", [GPT2, BERT, T5, ROBERTA, SMOL])
def test_edge_case_text_matches_tokenizer_ids(load_tokenizer, name):
    assert infer_split_rules(load_tokenizer(name).backend_tokenizer)
    assert_matches_tokenizer(load_tokenizer(name), generate_edge_cases(3000))


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer", "added", "rules"),
    [
        (N.NFKC(), P.Whitespace(), [], SplitRules(punctuation=True)),
        (
            N.Sequence([N.NFD(), N.StripAccents(), N.Lowercase()]),
            P.WhitespaceSplit(),
            [],
            SplitRules(punctuation=False),
        ),
        (N.BertNormalizer(), P.WhitespaceSplit(), [], SplitRules(punctuation=False, ideographs=True)),
        (N.BertNormalizer(), P.BertPreTokenizer(), ["中文"], SplitRules(punctuation=True)),
        (
            N.BertNormalizer(handle_chinese_chars=False),
            P.BertPreTokenizer(),
            [],
            SplitRules(punctuation=True),
        ),
        (None, P.Whitespace(), [tokenizers.AddedToken("a", single_word=True)], SplitRules(punctuation=False)),
        (None, P.Metaspace(), [], SplitRules(punctuation=False)),
        (N.NFC(), P.ByteLevel(add_prefix_space=True), ["  "], SplitRules(punctuation=False)),
        (None, P.ByteLevel(add_prefix_space=False), ["a."], SplitRules(punctuation=False)),
        (None, P.Split(tokenizers.Regex(LLAMA3), "isolated"), [], SplitRules(punctuation=True)),
        (None, P.Metaspace(prepend_scheme="first"), [], None),
        (None, P.Metaspace(split=False), [], None),
        (None, None, [], None),
        (N.Strip(), P.ByteLevel(), [], None),
        (None, P.Whitespace(), ["a b"], None),
        (None, P.ByteLevel(), [tokenizers.AddedToken("the", rstrip=True)], None),
    ],
)
def test_split_rules_are_inferred_only_for_safe_pipelines(normalizer, pre_tokenizer, added, rules):
    tokenizer = train_tokenizer(normalizer, pre_tokenizer, added)
    encoders, _ = Builder({"text": Text(tokenizer=tokenizer)}).fit([])
    assert infer_split_rules(encoders["text"].tokenizer.backend) == rules
    assert_matches_tokenizer(tokenizer, generate_edge_cases(1500))


def test_tokenizer_without_letters_keeps_its_special_tokens():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"^": 0, "$": 1, "60": 2, "62": 3}))
    tokenizer.pre_tokenizer = P.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("$", 1), ("^", 0))
    assert_matches_tokenizer(tokenizer, ["62 60"])


def test_text_containing_internal_separator_matches_tokenizer_ids():
    assert_matches_tokenizer(train_tokenizer(None, P.ByteLevel()), ["a \U0010fffe b", "the\U0010fffe"])


def test_unsafe_split_rules_fall_back_to_whole_texts(monkeypatch):
    monkeypatch.setattr(subwords, "infer_split_rules", lambda tokenizer: SplitRules(punctuation=True))
    with pytest.warns(UserWarning, match="differs from the tokenizer's"):
        assert_matches_tokenizer(train_tokenizer(None, P.Metaspace()), ["the, a. It!"] * 3)


def test_ids_are_correct_when_word_cache_is_reused_and_reset(monkeypatch):
    monkeypatch.setattr(word_cache, "_WORD_CACHE_BYTES", 20_000)
    tokenizer = train_tokenizer(None, P.ByteLevel())
    encoders, _ = Builder({"text": Text(tokenizer=tokenizer)}).fit([])
    for seed in (0, 1, 0, 2, 3, 4, 1, 4):
        texts = generate_edge_cases(200, seed)
        expected = [each.ids for each in tokenizer.encode_batch(texts)]
        assert read_rows(encode_in_memory(Records(texts), encoders)) == expected


def test_encoder_attributes_are_inferred_from_tokenizer(load_tokenizer):
    fields = {
        "gpt2": Text(tokenizer=load_tokenizer(GPT2), eos=True),
        "bert": Text(tokenizer=load_tokenizer(BERT), eos=True),
    }
    fields |= {
        "roberta": Text(tokenizer=load_tokenizer(ROBERTA), max_length=64),
        "t5": Text(tokenizer=load_tokenizer(T5)),
    }
    encoders, _ = Builder(fields).fit([])
    actual = {
        name: (each.prefix, each.suffix, each.pad, each.max_length, each.first_position, each.causal)
        for name, each in encoders.items()
    }
    assert actual == {
        "gpt2": ((), (50256,), 50256, 1024, 0, True),
        "bert": ((101,), (102,), 0, 512, 0, False),
        "roberta": ((0,), (2,), 1, 64, 2, False),
        "t5": ((), (1,), 0, 512, 0, True),
    }
    assert encoders["bert"].special_ids == (0, 100, 101, 102, 103)
    assert encoders["t5"].vocab.sentinel_ids == tuple(range(32099, 31999, -1))
    assert [len(encoders[name].vocab) for name in fields] == [len(each.tokenizer) for each in fields.values()]


def test_max_length_above_tokenizer_limit_raises(load_tokenizer):
    with pytest.raises(ValueError, match="at most its tokenizer's limit of 512, got 513"):
        Builder({"text": Text(tokenizer=load_tokenizer(BERT), max_length=513)}).fit([])


def test_special_token_strings_follow_split_special_tokens(load_tokenizer):
    plain = load_tokenizer(BERT, split_special_tokens=True)
    for tokenizer, separators in ((load_tokenizer(BERT), 2), (plain, 1)):
        _, store = fit_fields({"text": Text(tokenizer=tokenizer)}, ["a [SEP] b"])
        assert read_rows(store) == [tokenizer("a [SEP] b")["input_ids"]]
        assert read_rows(store)[0].count(102) == separators


def test_empty_lines_are_skipped_and_ids_are_counted(load_tokenizer):
    encoders, store = fit_fields(
        {"text": Text(tokenizer=load_tokenizer(BERT))}, ["the 😀", " ", "\ufe0f", "the"]
    )
    assert (read_rows(store), store.blanks.tolist()) == ([[101, 1996, 100, 102], [101, 1996, 102]], [1, 2])
    assert store.info["fields"]["text"]["unknown"] == 1
    assert (encoders["text"].vocab.counts[1996], encoders["text"].vocab.counts.sum()) == (2, 2)
    assert fit_fields({"text": Text(tokenizer=load_tokenizer(GPT2))}, ["a", " "])[1].blanks.tolist() == [1]


def test_hub_name_directory_and_file_give_same_ids(load_tokenizer):
    load_tokenizer(BERT).save_pretrained("saved")
    saved = tokenizers.Tokenizer.from_file("saved/tokenizer.json")
    saved.enable_truncation(4)
    saved.enable_padding(length=9)
    saved.save("padded.json")
    for spec in (BERT, "saved", Path("saved/tokenizer.json"), "padded.json"):
        encoders, store = fit_fields({"text": Text(tokenizer=spec)}, ["Some unsplittable words"])
        assert read_rows(store) == [load_tokenizer(BERT)("Some unsplittable words")["input_ids"]]
        assert (encoders["text"].pad, encoders["text"].vocab.mask_id) == (0, 103)
        assert encoders["text"].decode(read_rows(store)) == ["some unsplittable words"]


@pytest.mark.parametrize("corpora", [[], [["the cat"]]], ids=["unfitted", "fitted"])
def test_build_reuses_the_tokenizer_but_ignores_later_changes_to_it(load_tokenizer, monkeypatch, corpora):
    tokenizer = deepcopy(load_tokenizer(BERT))
    expected = tokenizer(["the cat sat"])["input_ids"]
    with monkeypatch.context() as patches:
        patches.setattr(subwords, "load_backend", None)
        encoders, _ = Builder({"text": Text(tokenizer=tokenizer)}).fit(list(map(create_source, corpora)))
    tokenizer.backend_tokenizer.model.max_input_chars_per_word = 1
    assert read_rows(encode_split(encoders, ["the cat sat"])) == expected
    assert type(encoders.state()["fields"][0]["facts"]) is dict


def test_filter_may_call_the_tokenizer_with_truncation_and_padding(load_tokenizer):
    tokenizer, texts = deepcopy(load_tokenizer(BERT)), ["the cat sat on the mat", "a"]
    expected = tokenizer(texts)["input_ids"]

    def is_encodable(record):
        return bool(tokenizer(record["text"], truncation=True, padding="max_length", max_length=4))

    source = Records([{"text": text} for text in texts]).filter(is_encodable, version=1)
    assert read_rows(Builder({"text": Text(tokenizer=tokenizer)}).fit([source])[1][0]) == expected


def test_python_tokenizers_encode_and_are_restored_from_state():
    transformers = pytest.importorskip("transformers")
    Path("vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGV", "<mask>"]))
    texts = ["LAVG", "G é"]
    for tokenizer in (transformers.EsmTokenizer("vocab.txt"), transformers.ByT5Tokenizer()):
        encoders, store = fit_fields({"text": Text(tokenizer=tokenizer)}, texts)
        assert read_rows(store) == tokenizer(texts)["input_ids"]
        assert (encoders["text"].pad, len(encoders["text"].vocab)) == (tokenizer.pad_token_id, len(tokenizer))
        restored = FieldEncoders.from_state(json.loads(json.dumps(encoders.state())))
        split = encode_in_memory(Records([{"text": ["LA", "V"]}]), restored)
        assert read_rows(split) == [tokenizer(["LA", "V"], is_split_into_words=True)["input_ids"]]
    assert restored["text"].decode(read_rows(store)) == texts


def test_missing_tokenizer_file_raises_with_path():
    with pytest.raises(FileNotFoundError, match=r"missing\.json does not exist"):
        Builder({"text": Text(tokenizer="missing.json")}).fit([])


def test_shared_bpe_is_trained_once_and_restored_from_state(monkeypatch):
    records = [{"de": "ein kleines Haus <pad>", "en": "a little house"}] * 3
    fields = {"de": Text(tokenizer="bpe", max_size=270), "en": Text(vocab="de", eos=True)}
    encoders, store = fit_fields(fields, records)
    assert len(encoders["en"].vocab) == 274
    assert len(read_rows(store, "en")[0]) < len("a little house")
    assert encoders["de"].decode(read_rows(store, "de")[0]) == "ein kleines Haus <pad>"
    assert min(read_rows(store, "de")[0]) >= 4
    assert read_rows(store, "en")[0][-1] == encoders["en"].vocab.eos_id == 2

    monkeypatch.setenv("LIT_SEQ_CACHE", "another")
    assert fit_fields(fields, records)[1].key == store.key
    monkeypatch.setenv("LIT_SEQ_CACHE", "a third")
    monkeypatch.delattr(tokenizers.trainers, "BpeTrainer")
    restored = FieldEncoders.from_state(json.loads(json.dumps(encoders.state())))
    again = encode_split(restored, records)
    assert (again.key, read_rows(again, "en")) == (store.key, read_rows(store, "en"))
    assert restored["de"].decode(read_rows(encode_split(restored, [{"de": "中", "en": "x"}]), "de")) == ["中"]


def read_texts(corpora, patterns):
    texts = []
    for pattern, column in patterns:
        for chunk in as_source(corpora / pattern, Path("cache")).read([column]):
            cells = chunk.table[column].to_pylist()
            texts += [cell if isinstance(cell, str) else " ".join(cell) for cell in cells]
    return [text for text in texts if text.strip()]


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_real_text_in_many_scripts_gets_identical_ids(load_tokenizer, corpora, name):
    assert_matches_tokenizer(load_tokenizer(name), read_texts(corpora, [("ntrex/*.txt", "text")])[::8])


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, BERT, T5, ROBERTA, SMOL, "FacebookAI/xlm-roberta-base"])
def test_every_id_of_every_corpus_is_identical(load_tokenizer, corpora, name):
    plain = ["english-novels", "state-of-the-union", "wikitext-2", "tiny-shakespeare"]
    patterns = [(f"{directory}/*.txt.gz", "text") for directory in plain]
    patterns += [(each, "text") for each in ("ntrex/**/*.txt", "tatoeba/tatoeba.*", "banking77/*.csv")]
    patterns += [("sentiment-sentences/*_labelled.txt", "text"), ("wnut17/*.conll", "form")]
    patterns += [("ud-*/*.conllu*", "form"), ("ecoli-proteome/*.gz", "sequence")]
    patterns += [("gsm8k/*.jsonl*", "question"), ("gsm8k/*.jsonl*", "answer")]
    texts = read_texts(corpora, patterns)
    _, store = fit_fields({"text": Text(tokenizer=load_tokenizer(name))}, texts)
    column, empty_indices = store.columns["text"], set(store.blanks.tolist())
    retained = [text for index, text in enumerate(texts) if index not in empty_indices]
    assert not any(load_tokenizer(name).tokenize(texts[index]) for index in empty_indices)
    for start in range(0, len(retained), 2000):
        for index, each in enumerate(
            load_tokenizer(name).backend_tokenizer.encode_batch_fast(retained[start : start + 2000]), start
        ):
            assert column.values[column.offsets[index] : column.offsets[index + 1]].tolist() == each.ids
