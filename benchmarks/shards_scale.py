"""Build a corpus of 1,000 files, kill the build twice, and append a file. Linux only.

``python -m benchmarks.shards_scale --gigabytes 1`` selects the size. It needs 2.5 times as much disk.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Metric
from benchmarks.random_corpus import TOKENIZERS, read_novel_lines, write_files
from lit_seq.build import Builder, encode_in_memory
from lit_seq.fields import Text
from lit_seq.sources import PlainText

_CONTEXT = multiprocessing.get_context("spawn")


def build_corpus(paths: list[Path], tokenizer: str | None, cache_dir: Path) -> tuple[float, int, int]:
    """Return the CPU time of a build, the peak memory of this process and the number of tokens."""
    start_time = time.process_time()
    encoders, (store,) = Builder({"text": Text(tokenizer=tokenizer)}, cache_dir).fit([PlainText(paths)])
    seconds = time.process_time() - start_time
    peak_bytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    values = store.columns["text"].values
    expected = encode_in_memory(PlainText(paths[-1]), encoders).columns["text"].values
    if (values[-len(expected) :] != expected).any():
        raise AssertionError(f"The store does not end with the ids of {paths[-1]}.")
    return seconds, peak_bytes, len(values)


def build_in_subprocess(*arguments: object) -> tuple[float, int, int]:
    with ProcessPoolExecutor(1, _CONTEXT) as executor:
        return executor.submit(build_corpus, *arguments).result()


def list_finished_tasks(cache_dir: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in cache_dir.glob("tasks/*/[!.]*")}


def count_tokenized_files(tasks: dict[Path, int], earlier_tasks: dict[Path, int]) -> int:
    return sum(b'"line_count"' in path.read_bytes() for path, _ in tasks.items() - earlier_tasks.items())


def measure_build(name: str, paths: list[Path], tokenizer: str | None, cache_dir: Path) -> Iterator[Metric]:
    *initial_paths, _ = paths
    finished: dict[Path, int] = {}
    start_time = time.perf_counter()
    for task_count in len(paths) // 3, 2 * len(paths) // 3:
        (process := _CONTEXT.Process(target=build_corpus, args=(initial_paths, tokenizer, cache_dir))).start()
        while process.is_alive() and len(list_finished_tasks(cache_dir)) < task_count:
            time.sleep(0.2)
        process.kill()
        process.join()
        finished = list_finished_tasks(cache_dir) | finished
    _, peak_bytes, token_count = build_in_subprocess(initial_paths, tokenizer, cache_dir)
    seconds, tasks = time.perf_counter() - start_time, list_finished_tasks(cache_dir)
    yield Metric(
        f"{name}, {sum(path.stat().st_size for path in initial_paths) / 1e9:.1f} GB in "
        f"{len(initial_paths):,} files, killed twice",
        f"{seconds:.0f} s for {token_count:,} tokens, {peak_bytes / 1e6:.0f} MB with the imports; "
        f"{len(finished.items() - tasks.items())} of {len(finished)} finished tasks repeated",
    )
    seconds, peak_bytes, _ = build_in_subprocess(paths, tokenizer, cache_dir)
    file_count = count_tokenized_files(list_finished_tasks(cache_dir), tasks)
    yield Metric(
        f"{name}, a file appended",
        f"{seconds:.1f} CPU-s, {peak_bytes / 1e6:.0f} MB, {file_count} file tokenized",
    )


def run_suite(corpora_dir: Path, gigabytes: float = 10, file_count: int = 1000) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as name:
        directory, file_bytes = Path(name), int(gigabytes * 1e9 / file_count)
        paths = write_files(directory, read_novel_lines(corpora_dir), range(file_count + 1), file_bytes)
        for description, tokenizer in TOKENIZERS.items():
            yield from measure_build(description, paths, tokenizer, directory / "cache")
            shutil.rmtree(directory / "cache")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--corpora", type=Path, default=os.environ.get("LIT_SEQ_CORPORA"))
    options = parser.parse_args()
    for metric in run_suite(options.corpora, options.gigabytes, options.files):
        print(f"| {metric.name} | {metric.value} |", flush=True)
