import itertools
import os
import threading

import pytest

from lit_seq.core.parallel import map_in_threads, prefetch_first_items


@pytest.fixture(autouse=True)
def _simulate_eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)


def test_results_are_in_input_order_if_later_items_finish_first():
    is_finished = [threading.Event() for _ in range(4)]

    def wait_for_successor(index):
        assert index == 3 or is_finished[index + 1].wait(30)
        is_finished[index].set()
        return index

    assert list(map_in_threads(wait_for_successor, range(4))) == [0, 1, 2, 3]


def test_lookahead_is_bounded_and_close_stops_the_threads():
    threads_before, items = set(threading.enumerate()), iter(range(1000))
    results = map_in_threads(abs, items, max_threads=2, pending_per_thread=3)
    assert list(itertools.islice(results, 10)) == list(range(10))
    assert next(items) == 10 + 2 * 3
    results.close()
    assert set(threading.enumerate()) <= threads_before


def test_exception_is_raised_after_the_preceding_results():
    results = map_in_threads(int, ["0", "1", "first", "second"])
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(ValueError, match="first"):
        next(results)


def test_prefetch_first_items_consumes_a_prefix_and_yields_every_item():
    computed = []
    items = prefetch_first_items(computed.append(item) or item for item in range(10))
    assert computed == [0, 1, 2, 3]
    assert list(items) == list(range(10))
