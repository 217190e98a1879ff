"""The commands on the ``hf_*`` models. Each export is loaded in a process that cannot import lit_seq."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tiny_models import save_tiny_model

QUIET = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
PIPELINE_SCRIPT = """
import json, sys
sys.modules["lit_seq"] = sys.modules["peft"] = None
from transformers import pipeline
task, inputs, options = json.loads(sys.argv[1])
print(json.dumps(pipeline(task, "exported", device="cpu")(inputs, **options), default=float))
"""
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }} {{ colon }} {{ message.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}a {{ colon }} {% endif %}"
)


@pytest.fixture
def train_arguments(corpus):
    """Return a function that saves a small model and gives the command that trains it on `corpus`."""
    rows = []
    for line in corpus:
        words = line.split()
        tags = [{"w3": "B-X", "w4": "I-X"}.get(word, "O") for word in words]
        messages = [{"role": "user", "content": words[0]}, {"role": "assistant", "content": words[1]}]
        rows.append(
            {"text": line, "form": line, "upos": tags, "label": "seven" if "w7" in words else "other"}
            | {"source": words[0], "target": " ".join(words[1:3]), "messages": messages}
        )
    Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def get_arguments(option, model_type, *overrides):
        name = save_tiny_model(model_type, "pretrained")
        model = [f"model={option}", f"model.name={name}", "model.learning_rate=0.02"]
        packing = ["data.batching.length=32", "data.batching.max_tokens=256"]
        is_packed = option in ("hf_causal", "hf_masked", "hf_tagger")
        data = ["data.train=table.jsonl", "data.val=0.1", *packing * is_packed]
        return ["train", *model, *data, "run_dir=run", "trainer.max_steps=40", *QUIET, *overrides]

    return get_arguments


@pytest.fixture
def train_model(run_cli, train_arguments):
    """Return a function that trains, deletes the pretrained model and the cache, and gives the metrics."""

    def run_train(*arguments):
        output = run_cli(*train_arguments(*arguments))
        shutil.rmtree("pretrained")
        shutil.rmtree("default-cache")
        return parse_metrics(output)

    return run_train


@pytest.fixture
def predict_lines(run_cli):
    def run_predict(lines, *overrides):
        Path("input.txt").write_text("\n".join(lines))
        run_cli("predict", "checkpoint=run", "input=input.txt", *QUIET, *overrides)
        return Path("predictions.txt").read_text().splitlines()

    return run_predict


@pytest.fixture
def run_pipeline(run_cli, run_python):
    def export_and_run(task, inputs, **options):
        run_cli("export", "checkpoint=run", "output_dir=exported")
        return json.loads(
            run_python("-c", PIPELINE_SCRIPT, json.dumps([task, inputs, options])).splitlines()[-1]
        )

    return export_and_run


def parse_metrics(output):
    return {name: float(value) for name, value in re.findall(r"((?:val|test)/\S+) ([\d.]+)", output)}


@pytest.mark.slow
def test_lora_classifier_trains_validates_predicts_and_exports(
    train_model, run_cli, predict_lines, run_pipeline, get_cli_error
):
    metrics = train_model(
        "hf_classifier", "bert", "model.lora.rank=8", "model.learning_rate=0.01", "trainer.max_steps=80"
    )
    assert metrics["val/accuracy"] > 0.9
    assert parse_metrics(run_cli("validate", "checkpoint=run", *QUIET)) == metrics
    assert predict_lines(["w6 w7 w8", "", "w15 w16 w17 " * 20]) == ["seven", "", "other"]
    results = run_pipeline("text-classification", ["w6 w7 w8", "w15 w16 w17"])
    assert [result["label"] for result in results] == ["seven", "other"]
    assert "must be a new or empty directory" in get_cli_error("export", "checkpoint=run", "output_dir=run")
    assert "`data.test` must be set" in get_cli_error("test", "checkpoint=run")


def test_causal_model_validates_and_continues_the_end_of_a_long_prompt(train_model, run_cli, predict_lines):
    metrics = train_model("hf_causal", "gpt2", "data.fields.text.eos=false", "model.max_new_tokens=3")
    assert parse_metrics(run_cli("validate", "checkpoint=run", *QUIET)) == metrics != {}
    # The last prompt exceeds both a row and the model's positions.
    lines = ["w1 w2 w3", "", "w17 w18", " ".join(f"w{index % 20}" for index in range(45))]
    assert predict_lines(lines[:1]) == ["w4 w5 w6"]
    predictions = predict_lines(lines, "max_new_tokens=2")
    assert predictions[:3] == ["w4 w5", "", "w19 w0"]
    assert predictions[3:] == predict_lines([" ".join(lines[3].split()[-30:])], "max_new_tokens=2") != [""]


@pytest.mark.slow
def test_exported_causal_model_generates_the_predictions(train_model, predict_lines, run_pipeline):
    train_model("hf_causal", "gpt2", "model.lora.rank=8", "trainer.max_steps=150")
    prompts = ["w1 w2", "w17"]
    assert predict_lines(prompts, "max_new_tokens=1") == ["w3", "w18"]
    results = run_pipeline(
        "text-generation", prompts, max_new_tokens=1, do_sample=False, return_full_text=False
    )
    assert [result[0]["generated_text"].strip() for result in results] == ["w3", "w18"]


@pytest.mark.slow
def test_exported_chat_model_has_the_template_of_its_training(train_model, run_pipeline):
    Path("chat.jinja").write_text(CHAT_TEMPLATE)
    chat = ["data.fields.text.chat.template=chat.jinja", "+data.fields.text.chat.template_kwargs.colon=':'"]
    train_model("hf_causal", "gpt2", "field@data.fields.text=chat", *chat, "trainer.max_steps=200")
    (result,) = run_pipeline(
        "text-generation", [{"role": "user", "content": "w5"}], do_sample=False, max_new_tokens=5
    )
    assert result["generated_text"][-1]["content"].strip() == "w6"
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "w5"}]
    assert (
        AutoTokenizer.from_pretrained("exported").apply_chat_template(messages, tokenize=False)
        == "u : w5 [SEP] "
    )


@pytest.mark.slow
def test_masked_model_fills_masks_and_exports(train_model, predict_lines, run_pipeline):
    train_model("hf_masked", "bert", "trainer.max_steps=600", "model.learning_rate=0.01")
    assert predict_lines(["w3 w4 [MASK] w6 w7", "w1"]) == ["w3 w4 w5 w6 w7", "w1"]
    assert run_pipeline("fill-mask", "w3 w4 [MASK] w6 w7")[0]["token_str"] == "w5"


def test_tagger_writes_one_tag_per_word(train_model, predict_lines):
    assert train_model("hf_tagger", "bert")["val/f1"] == 1
    assert predict_lines(["w2 w3 w4 w5"]) == ["O B-X I-X O"]
    # Words of several subwords, with punctuation, in a line that is split inside a word.
    assert [len(line.split()) for line in predict_lines(["don't w3", "abcdefg " * 9])] == [2, 9]


@pytest.mark.slow
def test_exported_tagger_finds_spans(train_model, run_pipeline):
    train_model("hf_tagger", "bert", "model.lora.rank=4")
    (span,) = run_pipeline("token-classification", "w2 w3 w4 w5", aggregation_strategy="first")
    assert (span["entity_group"], span["word"]) == ("X", "w3 w4")


@pytest.mark.slow
def test_seq2seq_model_reports_bleu_and_exports(train_model, run_cli, predict_lines):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    rows = [{"source": f"w{i}", "target": " ".join(f"w{i + j}" for j in range(1, 5))} for i in range(8)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows * 8)))
    train_model("hf_seq2seq", "t5", "data.train=pairs.jsonl", "data.val=null", "trainer.max_steps=150")
    assert predict_lines([row["source"] for row in rows]) == [row["target"] for row in rows]
    assert parse_metrics(run_cli("test", "checkpoint=run", "data.test=pairs.jsonl", *QUIET))["test/bleu"] == 1
    run_cli("export", "checkpoint=run", "output_dir=exported")
    tokenizer = AutoTokenizer.from_pretrained("exported")
    ids = AutoModelForSeq2SeqLM.from_pretrained("exported").generate(**tokenizer("w5", return_tensors="pt"))
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "w6 w7 w8 w9"


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("hf_causal", "gpt2", "model.lora.rank=4", "model.lora.dropout=0.1"),
        ("hf_masked", "bert", "model.gradient_checkpointing=true"),
        ("hf_seq2seq", "t5", "data.val=table.jsonl"),
        ("hf_classifier", "bert", "trainer.precision=bf16-mixed"),
        ("hf_tagger", "bert"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_resumed_run_ends_with_identical_weights(train_arguments, run_cli, arguments):
    checkpoints = ["checkpoint.every_n_train_steps=5", "checkpoint.save_top_k=-1", "trainer.max_steps=12"]
    command = train_arguments(*arguments, *checkpoints)
    expected = parse_metrics(run_cli(*command, "run_dir=uninterrupted"))
    assert parse_metrics(run_cli(*command, "resume='uninterrupted/checkpoints/step=5.ckpt'")) == expected
    assert not Path("run/checkpoints/step=5.ckpt").exists()
    assert_weights_match_uninterrupted_run()


@pytest.mark.slow
def test_run_killed_on_two_ranks_resumes_with_identical_weights(train_arguments, run_python):
    callback = ["+callbacks.kill._target_=fault_injection.KillCallback", "checkpoint.every_n_train_steps=7"]
    command = ["-m", "lit_seq", *train_arguments("hf_tagger", "bert", "trainer.devices=2", *callback)]
    run_python(*command, expected_status=-signal.SIGKILL, KILL_AT_STEP="23")
    resumed_output = run_python(*command)
    assert "Resuming from" in resumed_output
    assert parse_metrics(run_python(*command, "run_dir=uninterrupted")) == parse_metrics(resumed_output)
    assert_weights_match_uninterrupted_run()


def assert_weights_match_uninterrupted_run():
    resumed, uninterrupted = (torch.load(f"{run}/checkpoints/last.ckpt") for run in ("run", "uninterrupted"))
    torch.testing.assert_close(resumed["state_dict"], uninterrupted["state_dict"], rtol=0, atol=0)


def test_another_duration_is_another_run(run_cli, train_arguments):
    arguments = train_arguments("hf_classifier", "bert", "run_dir=null")
    for step_count in (1, 2):
        run_cli(*arguments, f"trainer.max_steps={step_count}")
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "augment=mask",
            "must have one text field and the objective CausalLM (augment=causal), got MaskTokens",
        ),
        ("data.fields.text.tokenizer=null", "must be that of the pretrained model, got None"),
        ("model.lora.alpha=8", "`lora.rank` must be an integer of at least 1, got None"),
        ("model.name=./missing", "missing does not exist"),
    ],
)
def test_invalid_setting_names_its_cause(get_cli_error, train_arguments, override, message):
    assert message in get_cli_error(*train_arguments("hf_causal", "bert", override))
