import re
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import pytest
import torch
from resume.processes import run_forked_module

EXAMPLE_APP = Path(__file__).parents[2] / "examples/hydra_app/app.py"


def parse_losses(output, name="val/loss"):
    return [float(value) for value in re.findall(rf"step \d+.* {name} (\S+)", output)]


def test_help_imports_no_heavy_dependency(run_python):
    for arguments in (["--help"], ["train", "--help"]):
        output = run_python("-X", "importtime", "-m", "lit_seq", *arguments)
        assert "usage: lit-seq" in output
        assert not re.search(r"\| +(torch|lightning|numpy|pyarrow)$", output, re.MULTILINE)


def test_train_without_data_learns_demo_dataset(run_cli):
    steps = ["trainer.max_steps=20", "trainer.val_check_interval=10", "model.warmup_steps=5"]
    first, last = parse_losses(run_cli("train", "data.batching.max_tokens=1024", *steps))
    assert last < first
    assert sorted(path.name for path in Path().iterdir()) == ["default-cache", "runs"]


def test_prepare_imports_neither_torch_nor_lightning(run_python, corpus):
    script = (
        "import sys; sys.modules.update(torch=None, lightning=None); from lit_seq.cli import main; main()"
    )
    assert "val: 400 examples" in run_python(
        "-c", script, "prepare", "data.train=corpus.txt", "data.val=corpus.txt"
    )


@pytest.mark.parametrize("augment", ["mask", "mask_words"])
def test_train_builds_no_store_after_prepare(run_cli, train_arguments, augment):
    overrides = [f"augment={augment}", "data.val=0.1", "data.fields.text.tokenizer=bpe"]
    store = Path(re.search(r"tokens, in (.*)", run_cli("prepare", *train_arguments[1:], *overrides))[1])
    before = sorted(store.parent.iterdir())
    run_cli(*train_arguments, *overrides, "trainer.max_steps=1")
    assert sorted(store.parent.iterdir()) == before


def test_prepare_prints_counts_and_train_reuses_its_store(run_cli, train_arguments, corpus):
    output = run_cli("prepare", *train_arguments[1:])
    assert f"train: 400 examples, {sum(len(line.split()) for line in corpus):,} tokens" in output
    assert "field text: 23 ids, 3 of them special" in output
    assert not Path("runs").exists()
    store = Path(re.search(r"tokens, in (.*)", output)[1])
    before = sorted(store.parent.iterdir()), store.stat().st_ino
    run_cli(*train_arguments, "trainer.max_steps=1")
    assert (sorted(store.parent.iterdir()), store.stat().st_ino) == before


@pytest.mark.parametrize(
    "overrides",
    [
        "augment=[randomize,mask] data.augment.mask.ratio=0.3 data.augment.randomize.ratio=0.1",
        "augment=[word_dropout,shuffle,delete,mask_words] batching=fixed_buckets",
        "augment=mask_spans batching=windows data.batching.length=8",
        "augment=causal batching=packing data.batching.length=32",
        "augment=electra batching=batch_size",
        "augment=t5 data.fields.text.sentinels=8",
        "augment=bart trainer.precision=bf16-mixed",
        "callbacks=[best,early_stopping] trainer.precision=bf16-true",
    ],
)
def test_validation_loss_decreases_for_objective_and_batching(run_cli, train_arguments, overrides):
    steps = ["trainer.max_steps=16", "trainer.val_check_interval=8", "model.warmup_steps=2"]
    first, last = parse_losses(run_cli(*train_arguments, "data.val=0.2", *steps, *overrides.split()))
    assert last < first


def test_mixture_run_prints_loss_of_each_evaluation_set(run_cli, train_arguments):
    Path("other.txt").write_text("x y z\n")
    output = run_cli(
        "train",
        *train_arguments[2:],
        "data=mixture",
        "data.train.corpora={main: corpus.txt, other: other.txt}",
        "data.train.weights={main: 9, other: 1}",
        "data.val={main: corpus.txt, other: other.txt}",
        "data.test=other.txt",
        "trainer.max_steps=3",
    )
    for name in ("val/main/loss", "val/other/loss", "test/loss"):
        assert len(parse_losses(output, name)) == 1


def test_source_object_override_is_instantiated(run_cli):
    Path("reviews.txt").write_text("good film\t1\nbad\t0\n")
    source = "data.train={_target_: lit_seq.sources.Tsv, path: reviews.txt, columns: [text, label]}"
    assert "train: 2 examples, 3 tokens" in run_cli("prepare", "data=classification", "augment=[]", source)


def test_line_of_33000_tokens_trains_with_defaults(run_cli):
    Path("speech.txt").write_text(" ".join(f"w{index % 5000}" for index in range(33_000)))
    run_cli("train", "data.train=speech.txt", "trainer.max_steps=1", "run_dir=run")
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 1
    assert all(weights.isfinite().all() for weights in checkpoint["state_dict"].values())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train=missing.txt", r"missing\.txt"),
        ("data.val=missing.txt", r"missing\.txt"),
        ("data.train=none-*.txt", r"none-\*\.txt"),
        ("data.augment.mask.ratio=1.5", r"data\.augment\.mask: .*ratio.*1\.5"),
        ("+data.augment.mask.ration=0.3", r"no option `data\.augment\.mask\.ration`.*Did you mean `ratio`"),
        ("+data.augment.maks.ratio=0.3", r"`data\.augment\.maks` .* Did you mean `mask`"),
        ("+data.fields.txt.min_count=2", r"`data\.fields\.txt` .* Did you mean `text`"),
        ("+data.trian=x", r"no option `data\.trian`.*Did you mean `train`"),
        ("+trainer.max_step=5", r"no option `trainer\.max_step`.*Did you mean `max_steps`"),
        ("+model.widht=8", r"no option `model\.widht`.*Did you mean `width`"),
        ("+trainr.devices=2", r"no option `trainr`\. Did you mean `trainer`"),
        ("+batching.max_tokens=8", r"under `data\.batching`"),
        ("model._target_=no.Such", r"model\._target_: .*no\.Such"),
        ("model.heads=3", r"`width` must be a multiple of 2 \* `heads` = 6, got 16"),
        ("model.dropout=2", r"`dropout` must be a number in \[0, 1\), got 2"),
        ("trainer.devices=0", "devices=0"),
        ("+trainer.callbacks=[]", "Put each under `callbacks`"),
        ("trainer.max_steps=10k", r"`trainer\.max_steps` must be a number, got '10k'"),
        ("data.fields.text.lowercase=no", "lowercase` must be true or false, got 'no'"),
        ("seed=-1", "seed.*-1"),
        ("resume=missing.ckpt", r"`resume` must be .* got missing\.ckpt"),
        ("model.width=${nothing}", r"model\.width: .*'nothing' not found"),
        ("augment=[]", "has no training target"),
        ("data=classification", r"MaskTokens on 'text' and the target field 'label'.*augment=\[\]"),
    ],
)
def test_invalid_input_fails_before_writing_any_file(get_cli_error, train_arguments, overrides, message):
    assert re.search(message, get_cli_error(*train_arguments, overrides))
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["corpus.txt"]


def test_added_key_is_accepted_if_interpolated(run_cli, train_arguments):
    assert "examples" in run_cli(
        "prepare", *train_arguments[1:], "+budget=64", "data.batching.max_tokens=${budget}"
    )


@pytest.mark.parametrize("override", ["data.trian=x", "+data.trian=x"])
def test_unknown_key_exits_without_traceback(override):
    status, output = run_forked_module("lit_seq", ["train", override], {})
    assert status == 1
    assert "data.trian" in output
    assert "Traceback" not in output


def test_error_in_custom_model_step_prints_traceback(run_cli, corpus, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("custom/model").mkdir(parents=True)
    Path("custom/model/failing.yaml").write_text("_target_: fault_injection.FailingModel\n")
    with pytest.raises(SystemExit):
        run_cli("train", "model=failing", "--config-dir", "custom", "data.train=corpus.txt")
    assert re.search(
        r"in training_step.*ValueError: injected model error", capsys.readouterr().err, re.DOTALL
    )


def test_url_credentials_are_neither_printed_nor_saved(run_cli, train_arguments):
    handler_class = type("SilentHandler", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    server = HTTPServer(("127.0.0.1", 0), handler_class)
    Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://ada:hunter2@127.0.0.1:{server.server_port}/corpus.txt?token=hunter2"
    try:
        output = run_cli(*train_arguments, "-m", f"data.train='{url}'", "trainer.max_steps=1")
    finally:
        server.shutdown()
        server.server_close()
    saved_files = {path.name: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    assert {"multirun.yaml", "config.yaml", "last.ckpt"} <= saved_files.keys()
    assert [name for name, content in saved_files.items() if b"hunter2" in content] == []
    assert "hunter2" not in output


@pytest.mark.usefixtures("corpus")
@pytest.mark.slow
def test_custom_hydra_app_trains_on_two_ranks(run_python):
    overrides = [
        "data.train=corpus.txt",
        "augment=[word_dropout,mask]",
        "hydra.run.dir=out",
        "trainer.devices=2",
    ]
    run_python(
        EXAMPLE_APP,
        *overrides,
        "trainer.accelerator=cpu",
        "trainer.max_steps=20",
        "trainer.val_check_interval=10",
    )
    header, *rows = (
        line.split(",") for line in Path("out/logs/version_0/metrics.csv").read_text().splitlines()
    )
    first, last = (float(value) for row in rows if (value := row[header.index("val/loss")]))
    assert last < first
    (checkpoint,) = Path("out").rglob("*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["lit_seq"]["progress"]["world_size"] == 2


@pytest.mark.slow
def test_wikitext_validation_loss_decreases_on_two_ranks(run_python, corpora):
    data = [f"data.train={corpora}/wikitext-2/test.txt.gz", f"data.val={corpora}/wikitext-2/valid.txt.gz"]
    losses = parse_losses(
        run_python("-m", "lit_seq", "train", *data, "trainer.accelerator=cpu", "trainer.devices=2")
    )
    assert len(losses) == 4
    assert losses[-1] < losses[0] - 0.2
