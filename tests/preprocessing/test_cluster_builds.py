"""Several processes divide a build, and the loss of one costs only its shard."""

import importlib.util
import os
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lit_seq.build import Builder
from lit_seq.fields import Text
from lit_seq.preprocessing import executors
from lit_seq.sources import PlainText

FILE_COUNT = 8
PREAMBLE = """
import os, time
from pathlib import Path

def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)

def log_call(record, node):
    with open("calls.log", "a") as file:
        print(record["text"].split()[0], node, file=file)
"""
RAY_SCRIPT = """
import threading

from benchmarks.ray_cluster import start_ray_cluster
from lit_seq.build import Builder
from lit_seq.fields import Text
from lit_seq.sources import PlainText

def hang_once(record):
    import ray

    log_call(record, node := ray.get_runtime_context().get_node_id())
    if record["text"].startswith("f5") and not Path("victim").exists():
        Path("victim").write_text(node)
        time.sleep(600)
    return {}

def kill_node():
    wait_until(lambda: Path("victim").exists() and Path("victim").read_text())
    (node,) = (each for each in cluster.worker_nodes if each.node_id == Path("victim").read_text())
    cluster.remove_node(node, allow_graceful=False)

with start_ray_cluster(2) as cluster:
    threading.Thread(target=kill_node, daemon=True).start()
    source = PlainText("*.txt").map(hang_once, version=1)
    _, (store,) = Builder({"text": Text()}, "cache", executor="ray").fit([source])
print(store.columns["text"].values.tolist())
"""
FIT_SCRIPT = """
import lightning as L
import torch

from lit_seq import SequenceDataModule
from lit_seq.preprocessing import executors
from lit_seq.sources import PlainText

executors._MAX_CONCURRENT_TASKS = 2

def wait_for_other_node(record):
    log_call(record, os.environ["NODE_RANK"])
    wait_until(lambda: set(Path("calls.log").read_text().split()[1::2]) == {"0", "1"})
    return {}

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * batch["loss_weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

data = SequenceDataModule(PlainText("*.txt").map(wait_for_other_node, version=1), cache_dir="cache")
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = L.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_steps=1, **options)
trainer.fit(Model(), data)
"""


@pytest.fixture(autouse=True)
def _write_files():
    for index in range(FILE_COUNT):
        Path(f"{index}.txt").write_text(f"f{index} a{index % 3} b\n")


def start_script(script, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | environment
    return subprocess.Popen(
        [sys.executable, "-c", PREAMBLE + script], env=environment, stdout=subprocess.PIPE, text=True
    )


def read_calls():
    """Return how often each file was encoded, and the nodes that did so."""
    words = Path("calls.log").read_text().split()
    return Counter(words[::2]), set(words[1::2])


def test_concurrent_builds_divide_the_files(monkeypatch):
    monkeypatch.setattr(executors, "_MAX_CONCURRENT_TASKS", 1)
    monkeypatch.setattr("lit_seq.sources.transformed.hash_function", lambda _: "the same on both nodes")
    calls, has_started = [], [threading.Event(), threading.Event()]

    def build(node):
        def wait_for_other_node(record):
            calls.append(record["text"])
            has_started[node].set()
            assert has_started[1 - node].wait(60)
            return {}

        return Builder({"text": Text()}).fit([PlainText("*.txt").map(wait_for_other_node, version=1)])[1][0]

    with ThreadPoolExecutor(2) as nodes:
        first, second = nodes.map(build, range(2))
    assert len(calls) == len(set(calls)) == len(first) == FILE_COUNT
    assert first.path == second.path


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
def test_killed_ray_node_costs_only_its_shard():
    process = start_script(RAY_SCRIPT)
    output, _ = process.communicate(timeout=500)
    assert process.returncode == 0
    counts, nodes = read_calls()
    assert (counts, len(nodes)) == ({f"f{index}": 1 + (index == 5) for index in range(FILE_COUNT)}, 2)
    _, (expected,) = Builder({"text": Text()}).fit([PlainText("*.txt")])
    assert str(expected.columns["text"].values.tolist()) in output.splitlines()


@pytest.mark.slow
def test_nodes_of_a_fit_divide_the_files():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    nodes = [start_script(FIT_SCRIPT, **address, NODE_RANK=str(rank), LOCAL_RANK="0") for rank in range(2)]
    for node in nodes:
        node.communicate(timeout=500)
    assert [node.returncode for node in nodes] == [0, 0]
    assert read_calls() == ({f"f{index}": 1 for index in range(FILE_COUNT)}, {"0", "1"})
