import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

MODEL_OVERRIDES = ["model.width=32", "model.learning_rate=0.02", "model.warmup_steps=10", "model.dropout=0"]


@pytest.fixture
def train_model(run_cli, train_arguments, corpus):
    """Return a function that trains, and then deletes the cache and the training file."""
    rows = [
        {"text": line, "form": line, "upos": line.upper(), "label": "w7" in line.split()} for line in corpus
    ]
    rows = [row | {"source": row["text"], "target": " ".join(row["upos"].split()[:2])} for row in rows]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run_train(*overrides):
        run_overrides = ["trainer.max_steps=80", "data.train=table.jsonl", "run_dir=run"]
        run_cli(*train_arguments, *MODEL_OVERRIDES, *run_overrides, *overrides)
        shutil.rmtree("default-cache")
        Path("table.jsonl").unlink()

    return run_train


@pytest.fixture
def predict_lines(run_cli):
    def run_predict(text, *overrides):
        Path("input.txt").write_text(text)
        run_cli("predict", "checkpoint=run", "input=input.txt", "trainer.accelerator=cpu", *overrides)
        return Path("predictions.txt").read_text().splitlines()

    return run_predict


def test_masked_model_fills_unknown_tokens_and_preserves_line_order(train_model, predict_lines):
    train_model("trainer.max_steps=200", "data.augment.mask.ratio=0.25", "data.batching.max_tokens=256")
    text = "w3 w4 _ w6 w7\n\nw11 w12 w13 w14 ? w16 w17\n \nw1\n\n"
    assert predict_lines(text) == ["w3 w4 w5 w6 w7", "", "w11 w12 w13 w14 w15 w16 w17", "", "w1", ""]


def test_causal_model_continues_each_line(train_model, predict_lines):
    train_model("augment=causal", "batching=packing", "data.batching.length=32")
    assert predict_lines("w1 w2 w3 w4\n\nw17 w18\n", "max_new_tokens=3") == ["w5 w6 w7", "", "w19 w0 w1"]


def test_causal_prompt_excludes_end_token(train_model, predict_lines):
    train_model("augment=causal", "data.fields.text.eos=true")
    assert predict_lines("w1 w2\nw17\n", "max_new_tokens=1") == ["w3", "w18"]


@pytest.mark.slow
def test_redirected_standard_output_gets_only_the_predictions(train_model):
    train_model("augment=causal")
    Path("input.txt").write_text("w1 w2\nw17\n" + "w1 " * 20 + "w2\n")  # a split is logged
    arguments = ["input=input.txt", "output=/dev/stdout", "max_new_tokens=1", "max_tokens=16"]
    command = [sys.executable, "-m", "lit_seq", "predict", "checkpoint=run", "trainer.accelerator=cpu"]
    with Path("log.txt").open("wb", buffering=0) as file:
        file.write(b"before\n")
        subprocess.run([*command, *arguments], stdout=file, check=True, timeout=400)
        file.write(b"after\n")
    lines = Path("log.txt").read_text().splitlines()
    assert (lines[:3], lines[4:]) == (["before", "w3", "w18"], ["after"])


def test_translation_stops_at_end_token(train_model, predict_lines):
    train_model("data=translation", "augment=seq2seq", "trainer.max_steps=200")
    assert predict_lines("w5 w6 w7 w8 w9\n\nw12 w13 w14\n") == ["W5 W6", "", "W12 W13"]


@pytest.mark.parametrize(
    "tokenizer", [[], ["data.fields.text.tokenizer=bpe", "data.fields.text.max_size=290"]]
)
def test_tagger_writes_one_tag_per_word_of_split_line(train_model, predict_lines, tokenizer):
    train_model("data=tagging", "augment=[]", "data.fields.text.bos=true", *tokenizer)
    text = "w3 w4\n\nw8 w9 w10 w11 w12 w13 w14 w15 w16\n"
    assert predict_lines(text) == text.upper().splitlines()
    # A word that spans two segments is tagged from its first subwords only, so compare just the counts.
    assert [len(line.split()) for line in predict_lines(text, "max_tokens=4")] == [2, 0, 9]


def test_classifier_writes_class_name(train_model, predict_lines):
    train_model("data=classification", "augment=[]")
    assert predict_lines("w6 w7 w8\nw15 w16 w17\n") == ["true", "false"]
    assert predict_lines("\n \n") == ["", ""]
    Path("input.csv").write_text("id,text\n1,w6 w7 w8\n,\n\n2,w15 w16 w17\n")
    assert predict_lines("", "input=input.csv") == ["true", "", "", "false"]


def test_character_segments_join_without_separator(train_model, predict_lines):
    train_model("data.fields.text.tokenizer=chars", "trainer.max_steps=1")
    assert predict_lines("w1 w2 w3 w4 w15 w16", "max_tokens=4") == ["w1 w2 w3 w4 w15 w16"]


def test_byte_predictions_are_joined_and_quoted_in_csv(train_model, predict_lines):
    train_model("data.fields.text.tokenizer=bytes", "trainer.max_steps=1")
    lines = ["ABCDEFGHIJ", "abc日本", "a, b", '"open', "", "=1+1"]
    assert predict_lines("\n".join(lines), "max_tokens=4") == lines
    predict_lines("\n".join(lines), "output=out.csv")
    with Path("out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [[cell] for cell in [*lines[:-1], "'=1+1"]]


def test_invalid_arguments_fail_without_overwriting_input(train_model, get_cli_error, corpus):
    train_model("trainer.max_steps=1")
    torch.save({"state_dict": {}}, "foreign.ckpt")
    for overrides, message in [
        ("input=corpus.txt", "checkpoint: Missing mandatory value"),
        ("checkpoint=nowhere input=corpus.txt", "run directory, got nowhere"),
        ("checkpoint=corpus.txt input=corpus.txt", "corpus.txt is corrupt, or is not a checkpoint"),
        ("checkpoint=foreign.ckpt input=corpus.txt", "does not name its LightningModule"),
        ("checkpoint=run input=missing.txt", "missing.txt"),
        ("checkpoint=run input=corpus.txt +outptu=x", "Did you mean `output`?"),
        ("checkpoint=run input=corpus.txt output=./corpus.txt", "other than those of the data"),
        ("checkpoint=run input=corpus.txt output=run/checkpoints/last.ckpt", "data or checkpoint"),
    ]:
        assert message in get_cli_error("predict", *overrides.split())
    assert Path("corpus.txt").read_text().splitlines() == corpus


@pytest.mark.slow
def test_two_ranks_write_same_predictions_as_one(train_model, predict_lines, run_python, corpus):
    train_model("augment=causal")
    expected = predict_lines("\n".join(corpus[:11]), "max_new_tokens=2")
    arguments = ["checkpoint=run", "input=input.txt", "output=two.txt", "max_new_tokens=2", "max_tokens=24"]
    run_python("-m", "lit_seq", "predict", *arguments, "trainer.accelerator=cpu", "trainer.devices=2")
    assert Path("two.txt").read_text().splitlines() == expected
