"""The tutorial's commands run as they are written, on a small table and a small model."""

import re
import shlex
from pathlib import Path

from tiny_models import save_tiny_model

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_tutorial_ends_with_a_model_that_loads_without_lit_seq(run_cli, run_python):
    page = (
        TUTORIAL.read_text("utf-8")
        .replace("\\\n", "")
        .replace("$MODEL", save_tiny_model("bert", "pretrained"))
    )
    rows = "".join(f"w1 w{index},card_arrival\nw3 w{index},exchange_rate\n" for index in range(20))
    for name in ("train.csv", "test.csv"):
        Path(name).write_text(f"text,category\n{rows}")
    outputs = {
        line.split()[0]: run_cli(*shlex.split(line)) for line in re.findall("^lit-seq (.*)", page, re.M)
    }

    assert list(outputs) == ["inspect", "train", "test", "predict", "export"]
    assert all(f"val/{name}" in outputs["train"] for name in ("loss", "accuracy", "macro_f1"))
    predictions = Path("intents.txt").read_text().split()
    accuracy = (predictions[::2].count("card_arrival") + predictions[1::2].count("exchange_rate")) / 40
    assert f"test/accuracy {accuracy:.4f}" in outputs["test"]
    (script,) = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    check = 'print(*(result["label"] for result in classify(["w1 w0", "w3 w0"])))'
    output = run_python("-c", f'import sys; sys.modules["lit_seq"] = None\n{script}{check}')
    assert output.splitlines()[-1].split() == predictions[:2]
