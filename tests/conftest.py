import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from fixed_costs import cache_config_parsing, freeze_heap, remove_system_costs
from hypothesis import settings
from s3_server import serve_bucket

# One thread here and in subprocesses: all then round alike, and parallel workers do not contend.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
remove_system_costs()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the imports create millions of objects, and little garbage
    try:
        return (yield)
    finally:
        gc.enable()
        if "omegaconf" in sys.modules:
            cache_config_parsing()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def corpora():
    """Return the directory of real corpora."""
    directory = os.environ.get("LIT_SEQ_CORPORA")
    if not directory:
        pytest.skip("set LIT_SEQ_CORPORA to the directory of real corpora")
    return Path(directory).resolve()


@pytest.fixture
def s3_server(monkeypatch):
    """Yield a local `S3Server`, to which every S3 client is directed."""
    with serve_bucket(monkeypatch) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    freeze_heap()


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Give each test its own cache, working directory and global seed."""
    monkeypatch.setenv("LIT_SEQ_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.chdir(tmp_path)
    os.environ.pop("PL_GLOBAL_SEED", None)


def pytest_itemcollected(item):
    # Recorded before `-m` deselects anything.
    vars(item.config).setdefault("collected_paths", set()).add(item.path)
