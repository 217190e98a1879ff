import json
import sys
from pathlib import Path

import pytest
from cli.conftest import QUIET_CPU_OVERRIDES, SMALL_MODEL_OVERRIDES

DATA_OVERRIDES = ["data.train=corpus.txt", "data.val=0.1", *SMALL_MODEL_OVERRIDES, *QUIET_CPU_OVERRIDES]
pytestmark = pytest.mark.usefixtures("corpus")


def read_json(name):
    return json.loads(Path(name).read_text())


def test_inspect_prints_and_saves_report_for_unavailable_devices(run_cli):
    overrides = [
        "trainer=gpu",
        "trainer.devices=[0,3]",
        "trainer.num_nodes=4",
        "trainer.accumulate_grad_batches=2",
    ]
    output = run_cli("inspect", "data.train=corpus.txt", *overrides, "output=[a.json,a.html]", "examples=2")
    assert all(
        phrase in output for phrase in ("8 ranks × 2 batches", "400 examples", "→<mask>", "Wrote a.html")
    )
    assert len(read_json("a.json")["splits"]["train"]["examples"]) == 2
    assert "<svg" in Path("a.html").read_text("utf-8")
    assert not Path("runs").exists()


def test_replay_finds_checkpoint_of_run_with_same_settings(run_cli):
    run_cli("train", *DATA_OVERRIDES, "trainer.max_steps=2", "trainer.accumulate_grad_batches=3")
    assert "last.ckpt" in run_cli("replay", *DATA_OVERRIDES, "step=1", "output=a.json")
    run_cli(
        "replay",
        *DATA_OVERRIDES,
        "step=1",
        "resume=null",
        "trainer.accumulate_grad_batches=3",
        "output=b.json",
    )
    with_checkpoint, without_checkpoint = read_json("a.json"), read_json("b.json")
    assert (with_checkpoint["accumulation"], with_checkpoint["assumption"]) == (3, None)
    assert with_checkpoint["batches"] == without_checkpoint["batches"]
    assert "no checkpoint" in without_checkpoint["assumption"]
    (checkpoint,) = Path("runs").glob("*/checkpoints/last.ckpt")
    assert "Step 2" in run_cli("replay", *DATA_OVERRIDES, f"resume={checkpoint}", "root_dir=elsewhere")


def test_inspect_without_rich_writes_file_but_cannot_print(run_cli, get_cli_error, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("rich.")] + ["rich"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "lit_seq.inspection.terminal", raising=False)
    assert 'pip install ".[inspect]"' in get_cli_error("inspect", *DATA_OVERRIDES)
    assert run_cli("inspect", *DATA_OVERRIDES, "output=a.html").endswith("Wrote a.html\n")


def test_output_path_equal_to_corpus_raises(get_cli_error):
    Path("corpus.json").write_text('{"text": "a b"}\n')
    assert "other than those of the data" in get_cli_error(
        "inspect", "data.train=corpus.json", "output=corpus.json"
    )
    assert read_json("corpus.json") == {"text": "a b"}
