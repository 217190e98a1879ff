"""An ordered parallel map with bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, repeat

_THREAD_NAME = "lit-seq-worker"
_PREFETCHED_ITEM_COUNT = 4
_REQUEST_THREAD_COUNT = 16


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    max_threads: int = 4,
    pending_per_thread: int = 1,
    sends_requests: bool = False,
) -> Generator[R, None, None]:
    """Yield ``function(item)`` in input order, computed on threads. ``function`` should release the GIL.

    Args:
        function: Called once for each item. A single item is processed on the calling thread.
        items: Consumed lazily.
        max_threads: The limit on threads, of which there is at most one for each available core.
        pending_per_thread: How many items each thread may be ahead of the consumer.
        sends_requests: Whether ``function`` mostly waits for a server. Then neither limit applies.
    """
    iterator = iter(items)
    first_items = deque(islice(iterator, 2))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    thread_count = _REQUEST_THREAD_COUNT if sends_requests else min(get_core_count(), max_threads)
    pool = ThreadPoolExecutor(thread_count, _THREAD_NAME)
    try:
        remaining = chain(_pop_items(first_items), iterator)
        yield from map_in_order(
            lambda item: pool.submit(function, item), remaining, thread_count * pending_per_thread
        )
    finally:
        _shut_down(pool)


def map_requests[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return ``function(item)`` for each item, on many threads, because it mostly waits for a server."""
    return list(map_in_threads(function, items, sends_requests=True))


def map_in_order[T, R](submit: Callable[[T], Future[R]], items: Iterable[T], max_pending: int) -> Iterator[R]:
    """Yield the result of ``submit(item)`` in input order, at most ``max_pending`` ahead of the consumer."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(submit(item))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    yield from map(Future.result, _pop_items(pending))


def iterate_on_thread[T](items: Iterator[T], max_pending: int) -> Generator[T, None, None]:
    """Yield ``items``, none of which is None, while a thread computes up to ``max_pending`` more."""
    pool = ThreadPoolExecutor(1, _THREAD_NAME)
    try:
        for item in map_in_order(lambda _: pool.submit(next, items, None), repeat(None), max_pending):
            if item is None:
                return
            yield item
    finally:
        _shut_down(pool)


def prefetch_first_items[T](items: Iterator[T]) -> Iterator[T]:
    """Compute the first few of ``items`` now, and return an iterator over all of them."""
    return chain(_pop_items(deque(islice(items, _PREFETCHED_ITEM_COUNT))), items)


def _shut_down(pool: ThreadPoolExecutor) -> None:
    # The garbage collector may close a generator on a worker, which must not wait for itself.
    pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)


def _pop_items[T](queue: deque[T]) -> Iterator[T]:
    """Yield and remove each item, so that the queue does not keep it alive."""
    while queue:
        yield queue.popleft()
