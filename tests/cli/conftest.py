import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from released.scenarios import run_command

SMALL_MODEL_OVERRIDES = ["model.width=16", "model.layers=1", "data.batching.max_tokens=128"]
QUIET_CPU_OVERRIDES = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process and returns its output."""

    def run_and_capture(*arguments):
        capsys.readouterr()
        run_command(*arguments)
        return "".join(capsys.readouterr())

    return run_and_capture


@pytest.fixture
def get_cli_error(run_cli):
    """Return a function that runs a command that must fail and returns its error message."""

    def get_error_message(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*arguments)
        assert exit_info.value.code.startswith("lit-seq: error: ")
        return exit_info.value.code.removeprefix("lit-seq: error: ")

    return get_error_message


@pytest.fixture
def run_python():
    """Return a function that runs Python in a new process group, kills the group, and returns the output."""

    def run_process(*arguments, expected_status=0, **environment):
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            # One thread, as in `run_command`, so that floating-point results are equal.
            env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output = process.communicate(timeout=400)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == expected_status, output
        return output

    return run_process


@pytest.fixture
def corpus():
    """Write and return lines of consecutive words modulo 20, so that a word's neighbours determine it."""
    rng = random.Random(0)
    spans = [(rng.randrange(20), rng.randint(3, 12)) for _ in range(400)]
    lines = [" ".join(f"w{(start + offset) % 20}" for offset in range(length)) for start, length in spans]
    Path("corpus.txt").write_text("\n".join(lines) + "\n")
    return lines


@pytest.fixture
def train_arguments(corpus):
    """The command-line arguments that train a small model on `corpus`."""
    return ["train", "data.train=corpus.txt", *SMALL_MODEL_OVERRIDES, *QUIET_CPU_OVERRIDES]
