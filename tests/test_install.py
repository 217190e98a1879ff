"""The package works after an install without extras, in a new environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*command, expected_returncode=0):
    """Run ``command``, check its exit status, and return its stdout and stderr."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == expected_returncode, output
    return output


@pytest.mark.slow
@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_install_without_extras_has_all_data_files_and_trains(install_source):
    run_command(os.environ.get("LIT_SEQ_INSTALL_PYTHON", sys.executable), "-m", "venv", "env")
    package = f"git+{ROOT.as_uri()}"
    if install_source == "wheel":
        run_command("env/bin/pip", "wheel", "--no-deps", package)
        (package,) = Path().glob("*.whl")
    run_command("env/bin/pip", "install", "-c", ROOT / "constraints.txt", package)

    # pip installs the last commit, so the expected files come from HEAD and not from the index.
    tracked_files = run_command("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "lit_seq")
    data_files = [name for name in tracked_files.splitlines() if not name.endswith(".py")]
    (site_packages,) = Path("env").glob("lib/*/site-packages")
    assert "lit_seq/py.typed" in data_files
    assert [name for name in data_files if not (site_packages / name).is_file()] == []

    run_command("env/bin/lit-seq", "train", "trainer.max_steps=3", "trainer.accelerator=cpu")
    assert list(Path("runs").glob("*/checkpoints/last.ckpt"))

    output = run_command(
        "env/bin/lit-seq", "prepare", "data.fields.text.tokenizer=bpe", expected_returncode=1
    )
    assert "pip install" in output
    assert "[hf]" in output


@pytest.mark.slow
def test_cuda_tests_are_collected_without_optional_packages():
    marker = "mark." + "cuda"  # this file must not match
    paths = [path for path in ROOT.glob("tests/**/test_*.py") if marker in path.read_text("utf-8")]
    missing = dict.fromkeys(["flask", "gigatoken", "moto", "peft", "ray", "s3fs", "tokie"])
    script = f"import sys, pytest; sys.modules.update({missing}); sys.exit(pytest.main())"
    output = run_command(sys.executable, "-c", script, "--collect-only", "-q", "-m", "cuda", *paths)
    assert "test_varlen.py::" in output
