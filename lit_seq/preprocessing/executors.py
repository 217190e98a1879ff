"""Run the tasks of a build on threads or on a Ray cluster."""

import os
import platform
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, Final, Literal

from tqdm import tqdm

from lit_seq.core.parallel import get_core_count

type Executor = Literal["threads", "ray"]
type Task[T, R] = Callable[[T, ChunkPool], R]
type _Submit[T, R] = Callable[[T], Future[R]]

_MAX_THREADS: Final = 64
_MAX_CONCURRENT_TASKS: Final = 16  # each buffers a shard, and can supply several threads with chunks
_WAITING_TASK_COUNT: Final = 3
_MAX_RETRIES: Final = 5
_worker_tasks: dict[str, Task[Any, Any]] = {}


class ChunkPool:
    """The threads on which all tasks of a process encode their chunks, so that one task can use every core.

    Args:
        thread_count: The number of threads.
        report_bytes: Receives the size of each chunk that a task has finished.

    Attributes:
        is_closed: Whether the build has ended, so that the result of a running task is not needed.
    """

    def __init__(self, thread_count: int, report_bytes: Callable[[int], object] = lambda _: None) -> None:
        self.report_bytes, self.is_closed = report_bytes, False
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count, "lit-seq-encoder")
        self._callers: set[int] = set()

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield ``function(item)`` in order. All callers together have about two items pending per thread."""
        iterator = iter(items)
        first_items = deque(islice(iterator, 2))
        if len(first_items) < 2:
            yield from map(function, first_items)
            return
        pending: deque[Future[R]] = deque()
        self._callers.add(caller := threading.get_ident())
        try:
            for item in chain((first_items.popleft() for _ in range(2)), iterator):
                pending.append(self._executor.submit(function, item))
                while len(pending) > max(2 * self._thread_count // len(self._callers), 1):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            self._callers.discard(caller)

    def close(self) -> None:
        """Stop the threads. A task that is still running raises at its next chunk."""
        self.is_closed = True
        self._executor.shutdown(cancel_futures=True)


def run_tasks[T, R](
    executor: Executor,
    task: Task[T, R],
    items: Iterable[T],
    item_count: int,
    description: str,
    sends_requests: bool = False,
) -> list[R]:
    """Return the result of ``task`` for each of the ``item_count`` ``items``, which are consumed lazily.

    With ``sends_requests``, more tasks run at once, because they wait for a server.
    If tasks fail, this raises the exception of the first in order. Ray repeats the tasks of a lost worker.

    Raises:
        ImportError: Ray is not installed.
        RuntimeError: Ray is not initialized.
    """
    results: dict[int, R] = {}
    start_workers = (
        _connect_to_ray if executor == "ray" else partial(_start_threads, sends_requests=sends_requests)
    )
    progress = tqdm(desc=description, total=item_count, unit="part", delay=1, leave=False, disable=None)
    with progress, start_workers(task, item_count, progress) as (submit, max_pending):
        pending: dict[Future[R], int] = {}

        def collect_results(max_remaining: int) -> None:
            while len(pending) > max_remaining:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    if future.exception() is not None:
                        for earlier in pending:
                            earlier.result()
                    results[pending.pop(future)] = future.result()
                    progress.update()

        for index, item in enumerate(items):
            pending[submit(item)] = index
            collect_results(max_pending)
        collect_results(0)
    return [results[index] for index in range(item_count)]


def divide_tasks[T, R](
    executor: Executor,
    task: Callable[..., R | None],
    items: Sequence[T],
    description: str,
    create_input: Callable[[T], object] = lambda item: item,
    *,
    sends_requests: bool = False,
) -> list[R]:
    """Call `run_tasks`, and divide the ``items`` among all processes that do so at the same time.

    ``task`` takes the keyword ``wait``. If that is false, it returns None while another process has its item.
    It receives the result of ``create_input``, which is called shortly before.
    """
    if not items:
        return []
    results = run_tasks(
        executor, partial(task, wait=False), map(create_input, items), len(items), description, sends_requests
    )
    if skipped := [index for index, result in enumerate(results) if result is None]:
        remaining = (create_input(items[index]) for index in skipped)
        awaited = run_tasks(executor, partial(task, wait=True), remaining, len(skipped), description)
        for index, result in zip(skipped, awaited, strict=True):
            results[index] = result
    return [result for result in results if result is not None]


@contextmanager
def _start_threads[T, R](
    task: Task[T, R], item_count: int, progress: Any, sends_requests: bool
) -> Iterator[tuple[_Submit[T, R], int]]:
    thread_count, total_bytes = min(get_core_count(), _MAX_THREADS), 0

    def report_bytes(byte_count: int) -> None:
        nonlocal total_bytes
        total_bytes += byte_count
        progress.set_postfix_str(tqdm.format_sizeof(total_bytes, "B"), refresh=False)
        progress.update(0)

    task_count, pool = min(thread_count, _MAX_CONCURRENT_TASKS), ChunkPool(thread_count, report_bytes)
    task_count += _WAITING_TASK_COUNT if sends_requests else 1  # one may be waiting for the disk
    tasks = ThreadPoolExecutor(task_count, "lit-seq-task")

    def submit(item: T) -> Future[R]:
        if item_count > 1:
            return tasks.submit(task, item, pool)
        future: Future[R] = Future()  # a generator or a database connection may belong to the calling thread
        future.set_result(task(item, pool))
        return future

    try:
        yield submit, 2 * task_count
    finally:
        tasks.shutdown(wait=False, cancel_futures=True)
        pool.close()
        tasks.shutdown()


@contextmanager
def _connect_to_ray[T, R](
    task: Task[T, R], item_count: int, progress: Any
) -> Iterator[tuple[_Submit[T, R], int]]:
    try:
        import ray
    except ImportError as error:
        if sys.version_info >= (3, 15):
            raise ImportError(
                f"executor='ray' needs Ray, which has no build for Python {platform.python_version()} yet. "
                """Use executor='threads', or run pip install ".[ray]" under Python 3.14."""
            ) from error
        raise ImportError("""executor='ray' needs Ray: run pip install ".[ray]\"""") from error
    if not ray.is_initialized():
        raise RuntimeError("executor='ray' needs a cluster: call ray.init() first")
    cpu_count = max(1, int(ray.cluster_resources().get("CPU", 1)))
    # Ray does not resolve a reference in a list, so a worker fetches the task and its tokenizers only once.
    arguments = uuid.uuid4().hex, [ray.put(task)], os.getcwd(), max(cpu_count // max(item_count, 1), 1)  # noqa: PTH109
    remote = ray.remote(max_retries=_MAX_RETRIES)(_run_on_worker)
    try:
        yield lambda item: remote.remote(*arguments, item).future(), 4 * cpu_count
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _run_on_worker(task_id: str, task_refs: list[Any], directory: str, thread_count: int, item: Any) -> Any:
    import ray

    if task_id not in _worker_tasks:
        _worker_tasks.clear()
        _worker_tasks[task_id] = ray.get(task_refs[0])
    original_directory, pool = os.getcwd(), ChunkPool(min(thread_count, get_core_count()))  # noqa: PTH109
    try:
        with suppress(OSError):  # only relative paths need it
            os.chdir(directory)
        return _worker_tasks[task_id](item, pool)
    finally:
        pool.close()
        os.chdir(original_directory)
