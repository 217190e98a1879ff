import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES_DIR = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _use_one_thread():
    """Fix the order of floating-point sums, and avoid CPU contention between parallel tests."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def load_example():
    """Return a function that imports an example by name."""

    def load_example(name):
        spec = importlib.util.spec_from_file_location(name, EXAMPLES_DIR / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load_example


@pytest.fixture(scope="session")
def run_example(load_example):
    """Return a function that calls an example's `main` in this process and returns its result."""
    return lambda name, *arguments: load_example(name).main(list(map(str, arguments)))


@pytest.fixture(scope="session")
def launch_example():
    """Return a function that runs an example as a script, which DDP requires, and returns its stdout."""

    def launch_example(name, *arguments):
        command = [sys.executable, EXAMPLES_DIR / f"{name}.py", *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return launch_example
