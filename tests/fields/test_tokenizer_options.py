"""Each interface of `Text` agrees with the tokenizer itself on generated texts."""

import random
from itertools import pairwise

import pytest
from building import fit_fields, read_rows, read_tokens

from lit_seq import Buckets, Chars, Ids, Numbers, Packing, SequenceDataModule, Tags, Text, Windows
from lit_seq.augment import CausalLM, SeqToSeq
from lit_seq.fields import FieldEncoders

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

WORDS = ["new", "york", "a", "ab", "abc", "b,", "né", "中文", "2", "=", "unseen😀"]


def generate_texts(seed, count=40):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 9))) for _ in range(count)]


def create_tokenizer(**options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    specials = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=26, special_tokens=specials, show_progress=False)
    backend.train_from_iterator(WORDS[:-1], trainer)
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    roles = dict(zip(["unk_token", "pad_token", "cls_token", "sep_token"], specials, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles, **options)


def load_rows(data, field="text", key="input_ids"):
    """Return the unpadded rows of the validation split, in input order."""
    rows = {}
    for batch in data.iterate_batches("val"):
        meta, text = batch["meta"], batch[field]
        mask = meta["segment_ids"] >= 0 if "segment_ids" in meta else text["attention_mask"]
        values = text[key] if key in text else batch[key]
        rows |= zip(batch["index"].tolist(), values[mask].split(meta["lengths"][field].tolist()), strict=True)
    return [rows[index].tolist() for index in sorted(rows) if index >= 0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("columns", "batching"),
    [(["a"], Buckets()), (["a"], Packing(16)), (["a", "b"], Buckets()), ([("a", "b")], Buckets())],
)
def test_truncation_matches_tokenizer(side, columns, batching):
    tokenizer = create_tokenizer(truncation_side=side)
    records = {"a": generate_texts(0), "b": generate_texts(1)}
    fields = {
        f"text{index}": Text(tokenizer=tokenizer, column=column, max_length=8 + index, overflow="truncate")
        for index, column in enumerate(columns)
    }
    data = SequenceDataModule(records, records, fields=fields, batching=batching)
    for name, field in fields.items():
        texts = [records[column] for column in field.get_columns(name)]
        assert (
            load_rows(data, name) == tokenizer(*texts, truncation=True, max_length=field.max_length).input_ids
        )


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncated_tags_match_word_ids(side):
    tokenizer, rows = create_tokenizer(truncation_side=side), [text.split() for text in generate_texts(2)]
    records = {"text": rows, "tags": [list(range(len(words))) for words in rows]}
    fields = {"text": Text(tokenizer=tokenizer, max_length=8, overflow="truncate"), "tags": Tags()}
    expected = []
    for words in rows:
        word_ids = tokenizer(words, is_split_into_words=True).word_ids()[1:-1]
        tags = [-100 if word in word_ids[:index] else word for index, word in enumerate(word_ids)]
        expected.append([-100, *(tags[-6:] if side == "left" else tags[:6]), -100])
    assert load_rows(SequenceDataModule(records, records, fields=fields), key="tags") == expected


def test_numbers_and_chars_match_word_ids():
    tokenizer, rows = create_tokenizer(), [text.split() for text in generate_texts(16)]
    records = {"text": rows, "size": [list(map(len, words)) for words in rows]}
    fields = {"text": Text(tokenizer=tokenizer), "size": Numbers(), "chars": Chars()}
    encoders, store = fit_fields(fields, records)
    expected, chars = tokenizer(rows, is_split_into_words=True), read_rows(store, "chars")
    assert read_rows(store) == expected.input_ids
    for row, (words, sizes) in enumerate(zip(rows, read_rows(store, "size"), strict=True)):
        pairs = pairwise([None, *expected.word_ids(row)])
        first_words = ["" if word in (None, previous) else words[word] for previous, word in pairs]
        assert sizes == [len(word) or -100 for word in first_words]
        assert list(map("".join, encoders["chars"].vocab.decode(chars[row]))) == first_words


def test_ids_are_truncated_on_the_side_of_their_tokenizer():
    tokenizer = create_tokenizer(truncation_side="left")
    records = {"text": tokenizer(generate_texts(3)).input_ids}
    fields = {"text": Ids(tokenizer=tokenizer, max_length=5, overflow="truncate")}
    assert load_rows(SequenceDataModule(records, records, fields=fields)) == [x[-5:] for x in records["text"]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_eos_is_labeled_only_at_the_end_of_an_answer(side):
    tokenizer = create_tokenizer(truncation_side=side)
    records = {"text": generate_texts(4), "answer": generate_texts(5)}
    field = Text(tokenizer=tokenizer, answer="answer", max_length=16, overflow="truncate")
    data = SequenceDataModule(records, records, fields={"text": field}, augment=[CausalLM()])
    expected = []
    for texts in zip(*records.values(), strict=True):
        prompt, answer = tokenizer(list(texts), add_special_tokens=False).input_ids
        labels = [-100] * len(prompt) + answer
        eos = 3 if side == "left" or len(labels) <= 14 else -100
        expected.append([-100, *(labels[-14:] if side == "left" else labels[:14]), eos])
    assert load_rows(data, key="labels") == expected


def test_eos_of_a_truncated_causal_pair_is_not_labeled():
    field = Text(tokenizer=create_tokenizer(), column=["a", "b"], eos=True, max_length=6, overflow="truncate")
    _, store = fit_fields({"text": field}, {"a": ["2", "2"], "b": ["2 2", "2 2 2"]})
    assert [row[-2:] for row in read_rows(store, layer="scored")] == [[True, True], [True, False]]


@pytest.mark.parametrize("separator", ["=", "", " ", " =", "= "])
def test_word_that_spans_prompt_and_answer_is_labeled(separator):
    records = {"text": ["2 + 2", *generate_texts(6)], "answer": ["4", *generate_texts(7)]}
    encoders, store = fit_fields({"text": Text(answer="answer", separator=separator)}, records)
    rows = zip(*records.values(), read_tokens(encoders, store), read_rows(store, layer="scored"), strict=True)
    for prompt, answer, tokens, mask in rows:
        assert tokens == (prompt + separator + answer).split()
        answer_length = len(answer.split())
        assert mask == [False] * (len(tokens) - answer_length) + [True] * answer_length


def create_translation_tokenizer(name):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"newyorkabc"]
    if name == "nllb":
        vocab = {token: index for index, token in enumerate(tokens)}
        return transformers.NllbTokenizer(vocab, src_lang="eng_Latn", tgt_lang="deu_Latn")
    return transformers.MBart50Tokenizer(
        [(token, -1) for token in tokens[1:]], src_lang="en_XX", tgt_lang="de_DE"
    )


@pytest.mark.parametrize("name", ["nllb", "mbart50"])
@pytest.mark.parametrize("layout", ["shared", "separate", "reversed"])
def test_translation_target_matches_text_target(name, layout):
    tokenizer = create_translation_tokenizer(name)
    records = {"en": generate_texts(8), "de": generate_texts(9)}
    fields = {
        "en": Text(tokenizer=tokenizer),
        "de": Text(vocab="en") if layout == "shared" else Text(tokenizer=tokenizer),
    }
    if layout == "reversed":
        fields = {"de": Text(tokenizer=tokenizer, text_target=True), "en": Text(vocab="de")}
    data = SequenceDataModule(records, records, fields=fields, augment=[SeqToSeq(target="de")])
    expected = tokenizer(records["en"], text_target=records["de"])
    assert (load_rows(data, "en"), load_rows(data, "de")) == (expected.input_ids, expected.labels)
    assert FieldEncoders.from_state(data.pipeline.encoders.state())["de"].prefix == (expected.labels[0][0],)


@pytest.mark.parametrize("limit", [None, 40])
def test_truncation_saved_in_tokenizer_json_is_not_a_limit(limit):
    tokenizer, records = create_tokenizer(model_max_length=limit), {"text": generate_texts(10)}
    tokenizer("a", truncation=True, max_length=6)
    tokenizer.save_pretrained("saved")
    tokenizer.backend_tokenizer.save("saved/tokenizer.json")
    data = SequenceDataModule(records, records, fields={"text": Text(tokenizer="saved/tokenizer.json")})
    assert data.pipeline.encoders["text"].max_length == limit
    assert load_rows(data) == tokenizer(records["text"]).input_ids


@pytest.mark.filterwarnings("error:.*whole texts")
@pytest.mark.parametrize("content", [" york", "york", "new york", "b, ", " "])
@pytest.mark.parametrize("option", ["single_word", "lstrip", "rstrip", "normalized"])
def test_added_token_matches_tokenizer(content, option):
    backend, texts = create_tokenizer().backend_tokenizer, generate_texts(11)
    backend.add_tokens([tokenizers.AddedToken(content, **{option: True})])
    _, store = fit_fields({"text": Text(tokenizer=backend)}, texts)
    assert read_rows(store) == [each.ids for each in backend.encode_batch(texts)]


@pytest.mark.slow
def test_canine_matches_tokenizer():
    tokenizer = transformers.CanineTokenizer()
    tokenizer._unicode_vocab_size = 0x1F601  # a ninth of the size, with the surrogates and all of WORDS
    first, second = generate_texts(12), generate_texts(13)
    fields = {"text": Text(tokenizer=tokenizer), "pair": Text(vocab="text", column=["text", "b"])}
    _, store = fit_fields(fields, {"text": first, "b": second})
    assert read_rows(store) == tokenizer(first).input_ids
    assert read_rows(store, "pair") == tokenizer(first, second).input_ids


@pytest.mark.parametrize("options", [{"column": ["text", "b"]}, {"answer": "b"}])
def test_windows_never_separate_joined_texts(options):
    records = {"text": ["a", "a b c"], "b": ["d", "e f g h"]}

    def create_data(length, **window_options):
        batching = Windows(length, **window_options)
        return SequenceDataModule(records, records, fields={"text": Text(**options)}, batching=batching)

    assert len(load_rows(create_data(8, stride=2))[1]) == 7 + ("column" in options)
    with pytest.raises(ValueError, match=r"line 2: .* must fit one window of 6 tokens"):
        create_data(6).loader("val")
    if "column" in options:
        with pytest.raises(ValueError, match="must be False for the pair"):
            create_data(8, concatenate=True).loader("val")


@pytest.mark.parametrize("side", ["left", "right"])
def test_eos_is_labeled_only_at_the_end_of_a_translation(side):
    tokenizer = create_tokenizer(truncation_side=side)
    records = {"en": generate_texts(14), "de": generate_texts(15)}
    fields = {name: Text(tokenizer=tokenizer, max_length=8, overflow="truncate") for name in records}
    data = SequenceDataModule(records, records, fields=fields, augment=[SeqToSeq()])
    full_ids = tokenizer(records["de"]).input_ids
    truncated_ids = tokenizer(records["de"], truncation=True, max_length=8).input_ids
    for batch in data.iterate_batches("val"):
        labels = batch["en"]["labels"]
        assert batch["meta"]["targets"] == (labels != -100).sum()
        for index, row in zip(batch["index"].tolist(), labels, strict=True):
            has_end = side == "left" or len(full_ids[index]) <= 8
            assert row[row != -100].tolist() == truncated_ids[index][: None if has_end else -1]


def test_decoder_target_in_the_source_language_raises():
    fields = {"de": Text(tokenizer=create_translation_tokenizer("nllb")), "en": Text(vocab="de")}
    with pytest.raises(ValueError, match="`text_target` of the field 'de' must be True"):
        SequenceDataModule([{"de": "a", "en": "b"}], fields=fields, augment=[SeqToSeq(target="de")]).loader(
            "train"
        )
