"""Build 10 GB in 1,000 files into a bucket, with two kills and an appended file, and load from the bucket.

It needs ``rclone`` and about 17 GB of disk.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Metric
from benchmarks.object_storage import (
    enter_directory,
    get_process_context,
    measure_loading,
    prepare_corpus,
    run_in_subprocess,
    write_corpus,
)
from benchmarks.s3_server import BUCKET, serve_bucket


def prepare_in_directory(directory: Path, url: str, environment: dict[str, str]) -> None:
    enter_directory(directory, environment)
    prepare_corpus(url)


def list_finished_tasks(bucket_dir: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in bucket_dir.glob("cache/tasks/*/*")}


def run_suite(corpora_dir: Path, file_count: int = 1000) -> Iterator[Metric]:
    with tempfile.TemporaryDirectory() as temp_dir, serve_bucket(Path(temp_dir, "server")):
        directory, bucket_dir, url = Path(temp_dir), Path(temp_dir, "server", BUCKET), f"s3://{BUCKET}/cache"
        write_corpus(corpora_dir, directory / "corpus", range(file_count))
        start_time, finished = time.perf_counter(), {}
        for task_count in file_count // 3, 2 * file_count // 3:
            arguments = directory, url, dict(os.environ)
            (process := get_process_context().Process(target=prepare_in_directory, args=arguments)).start()
            while process.is_alive() and len(list_finished_tasks(bucket_dir)) < task_count:
                time.sleep(1)
            if not process.is_alive():
                raise ChildProcessError(f"The build exited with status {process.exitcode} before the kill.")
            process.kill()
            process.join()
            finished = list_finished_tasks(bucket_dir) | finished
        _, memory, _, _ = run_in_subprocess(directory, prepare_corpus, url)
        seconds, tasks = time.perf_counter() - start_time, list_finished_tasks(bucket_dir)
        repeated_count = len(finished.items() - tasks.items())
        yield Metric(
            f"{file_count:,} files of 10 MB, killed twice",
            f"{seconds:.0f} s, {memory / 1e6:.0f} MB above the imports, "
            f"{repeated_count} of {len(finished)} tasks repeated",
        )
        write_corpus(corpora_dir, directory / "corpus", range(file_count, file_count + 1))
        seconds, _, id_bytes, state = run_in_subprocess(directory, prepare_corpus, url)
        tokenized_count = len(list_finished_tasks(bucket_dir).items() - tasks.items())
        yield Metric("Appending a file", f"{seconds:.0f} s, {tokenized_count} file tokenized")
        yield from measure_loading(directory, url, id_bytes, state)
