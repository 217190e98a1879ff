import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from building import describe_store

from lit_seq import Tags, Text
from lit_seq.build import Builder
from lit_seq.sources import JsonLines, Records

SCRIPT = """
import sys
from pathlib import Path

import ray

from lit_seq.build import Builder
from lit_seq.fields import Chars, Tags, Text
from lit_seq.sources import JsonLines, base

def use_small_chunks():
    base.CHUNK_BYTES = 20_000

use_small_chunks()
fields = {"text": Text(min_count=2), "tags": Tags(follows="text"), "chars": Chars(follows="text")}
fields["pieces"] = Text(column="text", tokenizer="bpe", max_size=300)
try:
    Builder(fields, "early", executor="ray").fit([JsonLines("good.jsonl")])
except RuntimeError as error:
    print(error)

ray.init(
    "local",
    num_cpus=2,
    include_dashboard=False,
    object_store_memory=80 << 20,
    runtime_env={"worker_process_setup_hook": use_small_chunks},
    _temp_dir=sys.argv[1],
)
try:
    for executor in ("threads", "ray"):
        Builder(fields, executor, executor=executor).fit([JsonLines("good.jsonl")])
    Builder(fields, "bad", executor="ray").fit([JsonLines("bad.jsonl")])
except ValueError as error:
    print(error)
finally:
    ray.shutdown()
"""

MERGE_SCRIPT = """
import pickle
import sys
from pathlib import Path
from unittest import mock

import ray

from lit_seq.build import Builder
from lit_seq.preprocessing import sharded_build, tasks
from lit_seq.sources import JsonLines

sharded_build.MERGED_PART_COUNT, sharded_build.MIN_MERGED_BYTES = 3, 0
tasks.MergeTask.__call__ = None  # only a worker can run it
sharded_build.MergedTables = mock.Mock(wraps=sharded_build.MergedTables)
fields, cache_dirs = pickle.loads(Path("arguments.pickle").read_bytes())
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=sys.argv[1])
try:
    for cache_dir in cache_dirs:
        Builder(fields, cache_dir, executor="ray").fit([JsonLines("*.jsonl")])
finally:
    ray.shutdown()
print(f"Read {sharded_build.MergedTables.call_count} merged tables.")
"""


requires_ray = pytest.mark.skipif(
    not importlib.util.find_spec("ray"), reason="Ray is not installed; it has no build for Python 3.15"
)


def run_ray_script(script):
    """Run ``script`` with a directory for Ray's sockets as its argument, and return its output."""
    # Even with its usage reports off, Ray asks cloud metadata services where it runs, unless this file says.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {
        "HOME": str(Path.cwd()),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps the cluster on loopback
    }
    with tempfile.TemporaryDirectory() as sockets:  # their paths must be short
        command = [sys.executable, "-c", script, sockets]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@requires_ray
@pytest.mark.slow
def test_ray_executor_writes_same_bytes_as_threads():
    lines = [f'{{"text": "w{n % 300} x{n}", "tags": "t{n % 5} u"}}\n' for n in range(4000)]
    Path("good.jsonl").write_text("".join(lines))
    Path("bad.jsonl").write_text("".join(lines) + '{"text": "a b", "tags": "u"}\n')
    output = run_ray_script(SCRIPT)
    assert "needs a cluster: call ray.init() first\n" in output
    assert (
        "\nbad.jsonl, line 4001: in the field 'tags', expected one value for each of 2 words, got 1.\n"
        in output
    )

    def read_files(cache):
        actual = (
            path
            for subdirectory in ("stores", "codecs", "shards")
            for path in Path(cache, subdirectory).glob("*/*")
        )
        return {
            path.relative_to(cache): path.read_bytes() for path in actual if not path.match("verified*.json")
        }

    assert len(read_files("ray")) > 10
    assert read_files("ray") == read_files("threads")


@requires_ray
@pytest.mark.slow
@pytest.mark.usefixtures("s3_server")
def test_tables_merged_on_ray_give_the_same_store_on_disk_and_in_s3():
    for index in range(7):
        lines = (f'{{"text": "w{n % (9 + index)} x{n * index}", "tags": "t{n % 5} u"}}\n' for n in range(50))
        Path(f"{index}.jsonl").write_text("".join(lines))
    fields = {"text": Text(min_count=2), "tags": Tags(follows="text")}
    fields["bytes"] = Text(column="text", tokenizer="bytes")
    cache_dirs = "cache", "s3://corpus/cache"
    Path("arguments.pickle").write_bytes(pickle.dumps((fields, cache_dirs)))
    assert "Read 4 merged tables." in run_ray_script(MERGE_SCRIPT)

    def build(cache_dir, executor):
        encoders, (store,) = Builder(fields, cache_dir, executor=executor).fit([JsonLines("*.jsonl")])
        return encoders.state(), describe_store(store)

    expected = build("scratch", "threads")
    for cache_dir in cache_dirs:
        assert build(cache_dir, "ray") == expected  # this process has no cluster, so it only reads the cache


@pytest.mark.parametrize(
    ("version", "message"),
    [((3, 14), r'pip install "\.\[ray\]"$'), ((3, 15), "no build for Python.*threads")],
)
def test_missing_ray_raises_with_the_cause(monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    builder = Builder({"text": Text()}, executor="ray")
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=message):  # noqa: PT012
        patch.setattr(sys, "version_info", version)
        builder.fit([Records(["a b"])])
