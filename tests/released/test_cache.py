"""A cache that a release wrote is served without a rebuild."""

from pathlib import Path

import pytest
from released.scenarios import CACHE_SCENARIOS, snapshot_cached_batches
from released.snapshots import assert_snapshots_match, read_expected

from lit_seq.build import list_cache


def stat_cache_files():
    """Return the inode and modification time of each file of the entries, derived indexes included."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for kind in ("codecs", "stores")
        for path in Path("cache", kind).rglob("*")
        if path.is_file() and path.name != "verified.json"
    }


@pytest.mark.parametrize("name", CACHE_SCENARIOS)
def test_cache_serves_the_recorded_batches_without_a_rebuild(copy_fixtures, name):
    copy_fixtures("cache")
    files_before = stat_cache_files()
    snapshots = snapshot_cached_batches(name)
    assert stat_cache_files() == files_before
    assert_snapshots_match(snapshots, read_expected(f"cache_{name}"))


def test_every_cache_entry_verifies(copy_fixtures):
    copy_fixtures("cache")
    entry_count = sum(len(list(Path("cache", kind).iterdir())) for kind in ("codecs", "stores"))
    assert entry_count > len(CACHE_SCENARIOS)
    assert [entry.verify() for entry in list_cache("cache")] == [None] * entry_count
