import copy

import pytest
from building import encode_split, fit_fields, read_rows, read_tokens

from lit_seq.fields import Text

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
ROBERTA, SMOL = "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"


def decode_scored_tokens(encoders, store, example=0):
    pairs = zip(read_rows(store)[example], read_rows(store, layer="scored")[example], strict=True)
    return encoders["text"].tokenizer.decode([index for index, scored in pairs if scored])


@pytest.mark.parametrize("max_length", [None, 11, 12])
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_pair_special_tokens_and_truncation_match_tokenizer(load_tokenizer, name, max_length):
    first = ["one " * a + "end" for a in range(12) for _ in range(12)]
    second = ["two " * b + "stop" for _ in range(12) for b in range(12)]
    field = Text(
        tokenizer=load_tokenizer(name), column=["a", "b"], max_length=max_length, overflow="truncate"
    )
    _, store = fit_fields({"text": field}, {"a": first, "b": second})
    expected = copy.deepcopy(load_tokenizer(name))(first, second, truncation=True, max_length=max_length)
    assert read_rows(store) == expected["input_ids"]
    if name == BERT:
        assert read_rows(store, layer="token_type_ids") == expected["token_type_ids"]
    else:
        assert "token_type_ids" not in store.columns["text"].layers
    untruncated = load_tokenizer(name).backend_tokenizer.encode_batch(list(zip(first, second, strict=True)))
    truncated_count = sum(len(each) > (max_length or 512) for each in untruncated)
    assert store.info["fields"]["text"].get("truncated", 0) == truncated_count


def test_word_level_pair_is_separated_by_eos():
    records = [{"a": "x y", "b": "z"}, {"a": "", "b": ""}, {"a": "", "b": "x"}]
    encoders, store = fit_fields({"text": Text(column=["a", "b"], bos=True, eos=True)}, records)
    assert read_tokens(encoders, store) == [
        ["<s>", "x", "y", "</s>", "z", "</s>"],
        ["<s>", "</s>", "x", "</s>"],
    ]
    assert read_rows(store, layer="token_type_ids") == [[0, 0, 0, 0, 1, 1], [0, 0, 1, 1]]
    assert encoders["text"].overflow == "error"


@pytest.mark.parametrize(
    ("separator", "prompt", "answer", "scored"),
    [
        ("\n", "What is 2 + 2?", "It is 4.", "It is 4."),
        (" ", "Answer:", "four", " four"),
        ("", "a bird is some", "thing else", " something else"),
    ],
)
def test_prompt_and_answer_are_tokenized_jointly_and_only_answer_is_scored(
    load_tokenizer, separator, prompt, answer, scored
):
    field = Text(tokenizer=load_tokenizer(GPT2), column="q", answer="a", separator=separator, eos=True)
    encoders, store = fit_fields({"text": field}, [{"q": prompt, "a": answer}])
    assert read_rows(store) == [[*load_tokenizer(GPT2)(prompt + separator + answer)["input_ids"], 50256]]
    assert decode_scored_tokens(encoders, store) == scored + "<|endoftext|>"
    prompts = encode_split(encoders, [prompt, ""], predict=True)
    assert read_rows(prompts) == [load_tokenizer(GPT2)((prompt + separator).rstrip(" "))["input_ids"]]
    assert prompts.blanks.tolist() == [1]


def test_prompt_words_are_not_scored_and_prediction_truncates_prompt_start():
    field = Text(column="q", answer="a", bos=True, eos=True, max_length=5, overflow="truncate")
    encoders, store = fit_fields({"text": field}, [{"q": "a b", "a": "c d"}])
    assert read_tokens(encoders, store) == [["<s>", "a", "b", "c", "</s>"]]
    assert read_rows(store, layer="scored") == [[False, False, False, True, False]]
    assert store.info["fields"]["text"]["truncated_tokens"] == 1
    assert read_tokens(encoders, encode_split(encoders, ["c c a b a"], predict=True)) == [
        ["<s>", "c", "a", "b", "a"]
    ]


def test_chat_scores_every_turn_of_the_assistant(load_tokenizer):
    turns = [("user", "Hi"), ("assistant", "Hello there."), ("user", "Bye?"), ("assistant", "Bye.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    records = [{"text": messages}, {"text": []}, {"text": messages[:2]}]
    encoders, store = fit_fields({"text": Text(tokenizer=load_tokenizer(SMOL), chat=True)}, records)
    assert read_rows(store) == load_tokenizer(SMOL).apply_chat_template([messages, messages[:2]])["input_ids"]
    assert decode_scored_tokens(encoders, store) == "Hello there.<|im_end|>\nBye.<|im_end|>\n"
    assert decode_scored_tokens(encoders, store, 1) == "Hello there.<|im_end|>\n"
    prompt = load_tokenizer(SMOL).apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert (
        read_rows(encode_split(encoders, [{"text": messages}, {"text": messages[:3]}], predict=True))
        == [prompt] * 2
    )


def test_invalid_chat_raises_with_line(load_tokenizer):
    with pytest.raises(ValueError, match="needs a chat_template"):
        fit_fields({"text": Text(tokenizer=load_tokenizer(GPT2), chat=True)}, ["x"])
    with pytest.raises(ValueError, match=r"line 1: .* a message needs a role"):
        fit_fields(
            {"text": Text(tokenizer=load_tokenizer(SMOL), chat=True)},
            [{"text": [{"speaker": "human", "value": "x"}]}],
        )
    tokenizer = copy.deepcopy(load_tokenizer(GPT2))
    tokenizer.chat_template = "{{ messages | length }}{{ messages | map(attribute='content') | join }}"
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    with pytest.raises(ValueError, match=r"line 1: .* rewrites earlier turns"):
        fit_fields({"text": Text(tokenizer=tokenizer, chat=True)}, [{"text": messages}])


def test_conversation_without_assistant_turn_raises(load_tokenizer):
    messages = [{"role": "user", "content": "a"}, {"role": "gpt", "content": "b"}]
    with pytest.raises(ValueError, match=r"line 1: .* 'assistant'.*\['gpt', 'user'\]"):
        fit_fields({"text": Text(tokenizer=load_tokenizer(SMOL), chat=True)}, [{"text": messages}])


def test_rendered_text_gets_no_special_tokens(load_tokenizer):
    bert = load_tokenizer(BERT)
    _, store = fit_fields({"text": Text(tokenizer=bert, add_special_tokens=False)}, ["[CLS] a cat [SEP]"])
    assert read_rows(store) == [bert("a cat")["input_ids"]]


def test_template_formats_columns_before_answer():
    field = Text(template="{{ {task} : {input.text} {task}", answer="output")
    records = [{"task": "add", "input": {"text": 12}, "output": "x"}]
    encoders, store = fit_fields({"text": field}, records)
    assert read_tokens(encoders, store) == [["{", "add", ":", "12", "add", "x"]]
    assert read_rows(store, layer="scored") == [[False] * 5 + [True]]
    prompts = [{"task": "", "input": {"text": ""}}, {"task": "x", "input": {"text": ""}}]
    assert read_tokens(encoders, encode_split(encoders, prompts, predict=True)) == [["{", "x", ":", "x"]]


@pytest.mark.parametrize("template", ["text", "{}", "{a:>3}", "{a!r}", "{a"])
def test_malformed_template_raises(template):
    with pytest.raises(ValueError, match="`template` must name columns"):
        Text(template=template)


@pytest.mark.parametrize("tokenizer", [None, "chars"])
def test_end_token_of_truncated_text_in_pair_is_not_scored(tokenizer):
    field = Text(tokenizer=tokenizer, column=["a", "b"], eos=True, max_length=4, overflow="truncate")
    _, store = fit_fields({"text": field}, [{"a": "x", "b": "y z"}, {"a": "x y", "b": "z"}])
    assert read_rows(store, layer="scored") == [[True, True, True, False], [True, False, True, True]]
