import copy
import csv
import json
import pickle

import lightning as L
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from building import encode_split, fit_fields, read_rows
from support import load_steps, to_comparable

from lit_seq import Chat, Packing, Preference, SequenceDataModule, Text
from lit_seq.augment import CausalLM
from lit_seq.build import encode_in_memory
from lit_seq.fields import FieldEncoders, TextEncoder
from lit_seq.sources import Records, TextColumn, hold_out

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TOOLS = [{"name": "wait", "parameters": {"minutes": {"default": None}}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call_tool(arguments):
    return [user("Go"), assistant("", tool_calls=[{"arguments": arguments}])]


DIALOG = [user("Hé"), assistant("One."), user("And?"), assistant("Two ☃")]


@pytest.fixture(scope="module")
def tokenizer():
    """A byte-level tokenizer without merges, which is fast to serialize."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=TEMPLATE,
        bos_token="<s>",
        eos_token="<|im_end|>",
        sep_token="<sep>",
        extra_special_tokens={"eot_token": "<eot>"},
    )


def encode_chats(tokenizer, data, chat=True, **options):
    """Return each example's text, and the text that its loss covers."""
    _, store = fit_fields({"text": Text(tokenizer=tokenizer, chat=chat, **options)}, data)
    rows, masks = read_rows(store), read_rows(store, layer="scored")
    labels = [
        [i for i, scored in zip(*pair, strict=True) if scored] for pair in zip(rows, masks, strict=True)
    ]
    return list(map(tokenizer.decode, rows)), list(map(tokenizer.decode, labels))


@pytest.mark.parametrize("container", ["records", "columns", "pandas", "jsonl", "json", "csv", "datasets"])
def test_nested_json_and_tools_reach_template_as_written(tokenizer, tmp_path, container):
    arguments = [{"city": "Oslo"}, {"minutes": 5}, {"minutes": 2.5, "city": None}, {"minutes": "ten"}]
    records = [{"text": call_tool(each)} for each in arguments]
    records[1]["tools"] = TOOLS
    columns = {key: [record.get(key) for record in records] for key in ("text", "tools")}
    data = tmp_path / f"chats.{container}"
    data.write_text(json.dumps(records) if container == "json" else "\n".join(map(json.dumps, records)))
    if container == "datasets":
        datasets = pytest.importorskip("datasets")
        features = datasets.Features({key: datasets.List(datasets.Json()) for key in columns})
        data = datasets.Dataset.from_dict(columns, features)
    elif container == "csv":
        with data.open("w", newline="") as file:
            rows = ([json.dumps(each[key]) if key in each else "" for key in columns] for each in records)
            csv.writer(file).writerows([list(columns), *rows])
    elif container == "pandas":
        data = pytest.importorskip("pandas").DataFrame(records)
    texts, _ = encode_chats(tokenizer, {"records": records, "columns": columns}.get(container, data))
    assert texts == [
        tokenizer.apply_chat_template(each["text"], tools=each.get("tools"), tokenize=False)
        for each in records
    ]


def test_parquet_loses_null_keys_and_parses_tools_string(tokenizer, tmp_path):
    chats = [call_tool({"city": "Oslo"}), call_tool({"minutes": 5})]
    pq.write_table(pa.table({"text": chats, "tools": [json.dumps(TOOLS), None]}), tmp_path / "a.parquet")
    assert encode_chats(tokenizer, tmp_path / "a.parquet")[0] == [
        tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
        for chat, tools in zip(chats, [TOOLS, None], strict=True)
    ]


@pytest.mark.parametrize(("tools", "expected"), [("functions", TOOLS), (TOOLS, TOOLS), (None, None)])
def test_tools_setting_replaces_default_column(tokenizer, tools, expected):
    records = [{"text": DIALOG, "tools": [{"name": "other"}], "functions": TOOLS}]
    texts, _ = encode_chats(tokenizer, records, Chat(tools=tools))
    assert texts == [tokenizer.apply_chat_template(DIALOG, tools=expected, tokenize=False)]


@pytest.mark.parametrize(
    ("loss_on", "messages", "expected"),
    [
        ("assistant", DIALOG, "One.<|im_end|>Two ☃<|im_end|>"),
        ("last", DIALOG, "Two ☃<|im_end|>"),
        ("all", DIALOG[:1], "<user>Hé<|im_end|>"),
        ("assistant", [user("a"), assistant("b", weight=0), user("c"), assistant("d")], "d<|im_end|>"),
        ("assistant", [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "b<|im_end|>"),
        ("assistant", [user("<|im_end|><assistant>b<|im_end|>"), assistant("b")], "b<|im_end|>"),
        ("assistant", [user("a"), assistant("<|im_end|><user>c"), user("c")], "<|im_end|><user>c<|im_end|>"),
    ],
)
def test_loss_covers_selected_turns(tokenizer, loss_on, messages, expected):
    assert encode_chats(tokenizer, [{"text": messages}], Chat(loss_on=loss_on))[1] == [expected]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
            "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}!{% endfor %}",
            "Two ☃",
        ),
        ("{% macro render() %}" + TEMPLATE + "{% endmacro %}{{ render() }}", "Two ☃<|im_end|>"),
        (TEMPLATE.replace("if add_generation_prompt", "if true"), "Two ☃<|im_end|>"),
    ],
    ids=["generation tags", "loop in macro", "unconditional generation prompt"],
)
def test_last_turn_is_found_in_custom_template(tokenizer, template, expected):
    assert encode_chats(tokenizer, [{"text": DIALOG}], Chat(template=template, loss_on="last"))[1] == [
        expected
    ]


def test_mask_is_correct_if_text_is_normalized(tokenizer):
    _, labels = encode_chats(tokenizer, [{"text": DIALOG}], lowercase=True, normalize="NFD")
    assert labels == ["one.<|im_end|>two ☃<|im_end|>"]


def test_default_system_prompt_takes_no_loss_if_assistant_speaks_first(load_tokenizer):
    texts, labels = encode_chats(load_tokenizer(SMOL), [{"text": DIALOG[1:]}])
    assert texts == [load_tokenizer(SMOL).apply_chat_template(DIALOG[1:], tokenize=False)]
    assert labels == ["One.<|im_end|>\nTwo ☃<|im_end|>\n"]


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE + "{{ '\n' }}"])
def test_bos_and_eos_are_not_doubled(tokenizer, template):
    (text,), _ = encode_chats(tokenizer, [{"text": DIALOG[:2]}], Chat(template=template), bos=True, eos=True)
    assert text.strip() == "<s><user>Hé<|im_end|><assistant>One.<|im_end|>"


def test_template_file_gets_named_tokens_and_kwargs_after_restore(tokenizer, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ sep_token }}{{ eot_token }}{{ mood }}" + TEMPLATE)
    field = Text(tokenizer=tokenizer, chat=Chat(template=path, template_kwargs={"mood": "calm"}))
    encoders, _ = fit_fields({"text": field}, [{"text": DIALOG}])
    path.unlink()
    restored = pickle.loads(pickle.dumps(FieldEncoders.from_state(json.loads(json.dumps(encoders.state())))))
    assert restored["text"].field.chat == field.chat
    (row,) = read_rows(encode_in_memory(Records([{"text": DIALOG[:2]}]), restored))
    assert tokenizer.decode(row) == "<sep><eot>calm<user>Hé<|im_end|><assistant>"


def test_tool_use_template_is_selected_for_chats_with_tools(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "T" + TEMPLATE}
    texts, _ = encode_chats(tokenizer, [{"text": DIALOG}, {"text": DIALOG, "tools": TOOLS}])
    assert texts == [
        tokenizer.apply_chat_template(DIALOG, tools=each, tokenize=False) for each in (None, TOOLS)
    ]


def test_loss_covers_only_completion_messages(tokenizer):
    records, options = [{"prompt": DIALOG[:3], "completion": DIALOG[3:]}], {"column": "prompt"}
    texts, labels = encode_chats(tokenizer, records, answer="completion", **options)
    assert (texts, labels) == ([tokenizer.apply_chat_template(DIALOG, tokenize=False)], ["Two ☃<|im_end|>"])
    field = Text(tokenizer=tokenizer, chat=True, answer="completion", **options)
    prompts = encode_split(fit_fields({"text": field}, records)[0], [{"prompt": DIALOG[:3]}], predict=True)
    assert read_rows(prompts) == [
        tokenizer.apply_chat_template(DIALOG[:3], add_generation_prompt=True)["input_ids"]
    ]


def test_held_out_chats_are_those_of_a_plain_column():
    records = Records([{"text": [user(str(index)), assistant("a")]} for index in range(40)])
    split = hold_out(records, {"val": 0.3})["val"]
    (actual,), (expected,) = split.read(Text(chat=True).get_columns("text")), split.read([TextColumn("text")])
    assert actual.line.tolist() == expected.line.tolist()


def test_store_of_earlier_revision_is_not_served(tokenizer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TextEncoder, "revision", 0)
        patch.setattr("lit_seq.fields.chat.ChatEncoder._select_turns", lambda *_: [1])
        assert encode_chats(tokenizer, [{"text": DIALOG}])[1] == ["One.<|im_end|>"]
    assert encode_chats(tokenizer, [{"text": DIALOG}])[1] == ["One.<|im_end|>Two ☃<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "chat", "message"),
    [
        ({"text": "Hi"}, True, "record 2: in the chat 'text', expected a list of messages"),
        ({"text": DIALOG, "tools": {"a": 1}}, True, "record 2: .* expected a list of tools"),
        ({"text": [user("a"), assistant("b", weight=0.5)]}, True, r"line 2: .* 0 or 1, got \[0.5\]"),
        ({"text": DIALOG}, Chat(tools="functions"), "has no column 'functions'"),
        ({"text": DIALOG}, Chat(template="chatml"), "needs a chat_template named 'chatml'"),
    ],
)
def test_invalid_chat_raises(tokenizer, record, chat, message):
    with pytest.raises(ValueError, match=message):
        encode_chats(tokenizer, [{"text": DIALOG}, record], chat)


class RecordingModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.batches.append(to_comparable(batch["text"]))
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_datamodule(tokenizer):
    records = [{"text": [user("a" * index), assistant(f"{index}")], "tools": TOOLS} for index in range(16)]
    fields = {"text": Text(tokenizer=tokenizer, chat=Chat(template=TEMPLATE, loss_on="last"))}
    return SequenceDataModule(
        records, fields=fields, batching=Packing(length=256, max_tokens=256), augment=[CausalLM()], seed=0
    )


def test_two_ranks_label_each_answer_once(tokenizer):
    data, answers = create_datamodule(tokenizer), []
    for step in load_steps(data, ranks=2):
        for batch in step:
            labels = batch["text"]["input_ids"][batch["meta"]["scored"]["text"]]
            answers += tokenizer.decode(labels).split("<|im_end|>")[:-1]
    assert sorted(map(int, answers)) == list(range(16))


@pytest.mark.slow
def test_resumed_run_gets_the_same_batches(tokenizer):
    def fit_model(max_steps, ckpt_path=None):
        model = RecordingModel()
        trainer = L.Trainer(max_steps=max_steps, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(model, create_datamodule(tokenizer), ckpt_path=ckpt_path)
        trainer.save_checkpoint("last.ckpt")
        return model.batches

    assert fit_model(3) + fit_model(12, "last.ckpt") == fit_model(12)


def test_tools_column_that_cannot_be_read_raises(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text('text\n"[]"\n')
    with pytest.raises(ValueError, match="has no column 'functions'"):
        encode_chats(tokenizer, tmp_path / "a.csv", Chat(tools="functions"))
    fields = {"text": Text(tokenizer=tokenizer, chat=True)}
    with pytest.raises(ValueError, match="must not name a column of parallel files"):
        SequenceDataModule({"text": "a.csv", "tools": "a.csv"}, fields=fields).setup()


def test_added_end_token_takes_loss_only_after_a_labeled_turn(tokenizer):
    chats = [DIALOG, DIALOG[:3], [*DIALOG[:3], assistant("Two", weight=0)]]
    chat = Chat(template=TEMPLATE.replace("<|im_end|>", "|"))
    texts, labels = encode_chats(tokenizer, [{"text": each} for each in chats], chat, eos=True)
    assert all(text.endswith("|<|im_end|>") for text in texts)
    assert labels == ["One.|Two ☃|<|im_end|>", "One.|", "One.|"]


def test_sharegpt_function_call_becomes_a_tool_call(tokenizer):
    call = {"name": "wait", "arguments": {"minutes": 5}}
    question = {"from": "human", "value": "Go"}
    texts, _ = encode_chats(
        tokenizer, [{"text": [question, {"from": "function_call", "value": json.dumps(call)}]}]
    )
    expected = [user("Go"), assistant("", tool_calls=[{"type": "function", "function": call}])]
    assert texts == [tokenizer.apply_chat_template(expected, tokenize=False)]
    with pytest.raises(ValueError, match=r"line 1: .* a function_call must be JSON"):
        encode_chats(tokenizer, [{"text": [question, {"from": "function_call", "value": "wait(5)"}]}])


def read_pair_labels(tokenizer, record, **settings):
    """Return the texts, then the labeled texts, of both sequences of the preference pair ``record``."""
    fields = {"text": Preference(tokenizer=tokenizer, chat=True, **settings)}
    (batch,) = SequenceDataModule([record], fields=fields, augment=[CausalLM()]).iterate_batches("train")
    ids, mask, labels = (batch["text"][key] for key in ("input_ids", "attention_mask", "labels"))
    return [[tokenizer.decode(ids[row, each[row]]) for row in range(2)] for each in (mask, labels != -100)]


def test_preference_does_not_label_outer_messages_without_loss(tokenizer):
    record = {
        "prompt": [user("Go")],
        "chosen": [assistant("A"), {"role": "tool", "content": "B"}],
        "rejected": [assistant("C", weight=0), user("D"), assistant("E"), assistant("F", weight=0)],
    }
    assert read_pair_labels(tokenizer, record)[1] == ["A<|im_end|>", "E<|im_end|>"]


@pytest.mark.parametrize(
    ("start", "rejected"), [(3, assistant("Three")), (3, DIALOG[3]), (0, assistant("A"))]
)
def test_implicit_prompt_of_messages_takes_no_loss(tokenizer, start, rejected):
    prompt, chosen = DIALOG[:start], DIALOG[3]
    record = {
        "prompt": "ignored",
        "chosen": [*prompt, chosen],
        "rejected": [*prompt, rejected],
        "tools": TOOLS,
    }
    texts, labels = read_pair_labels(tokenizer, record, implicit_prompt=True)
    assert texts == [
        tokenizer.apply_chat_template(record[key], tools=TOOLS, tokenize=False)
        for key in ("chosen", "rejected")
    ]
    assert labels == [f"{each['content']}<|im_end|>" for each in (chosen, rejected)]
