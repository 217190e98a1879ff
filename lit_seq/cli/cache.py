"""``lit-seq cache``: list, verify and remove cache entries."""

import argparse
from datetime import datetime

from tqdm import tqdm

from lit_seq.build import CacheEntry, get_cache_dir, list_cache
from lit_seq.core.escaping import escape_unprintable
from lit_seq.preprocessing.cache_entries import compute_total_size

_PRINTED_KEY_LENGTH = 12
_MIN_PREFIX_LENGTH = 4
_DESCRIPTIONS = {
    "codecs": "vocabularies",
    "store": "unreadable",
    "shards": "in no store",
    "copy": "copy of a bucket",
}


def run_command(arguments: list[str]) -> None:
    """Apply the action in the command-line ``arguments`` to the entries that they select.

    Raises:
        ValueError: The selection is invalid, or ``verify`` finds a corrupt entry.
    """
    actions = {"list": _list_entries, "verify": _verify_entries, "remove": _remove_entries}
    parser = argparse.ArgumentParser(
        prog="lit-seq cache", description="List, verify or remove cached stores, vocabularies and downloads."
    )
    parser.add_argument("action", nargs="?", choices=actions, default="list")
    parser.add_argument("keys", nargs="*", metavar="KEY", help="a prefix of a listed key; default: all")
    parser.add_argument("--all", action="store_true", help="with `remove`, remove every entry")
    parser.add_argument("--cache-dir", help="a path or a URL; default: $LIT_SEQ_CACHE, or the user's cache")
    options = parser.parse_intermixed_args(arguments)
    if options.action == "remove" and options.all == bool(options.keys):
        raise ValueError("`remove` requires either keys or --all. `lit-seq cache` lists the keys.")
    entries = list_cache(options.cache_dir)
    if options.keys:  # resolve every key before removing anything
        entries = list(dict.fromkeys(_find_entry(prefix, entries) for prefix in options.keys))
    actions[options.action](entries)
    entry_count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
    total_size = tqdm.format_sizeof(compute_total_size(entries), "B")
    print(f"{entry_count}, {total_size}, in {get_cache_dir(options.cache_dir)}")


def _find_entry(prefix: str, entries: list[CacheEntry]) -> CacheEntry:
    matches = [entry for entry in entries if entry.key.startswith(prefix)]
    if len(matches) != 1 or len(prefix) < _MIN_PREFIX_LENGTH:
        raise ValueError(
            f"`KEY` must be a prefix of exactly one key, of {_MIN_PREFIX_LENGTH} or more characters, got "
            f"{prefix!r}, which matches {len(matches)}. `lit-seq cache` lists the keys."
        )
    return matches[0]


def _list_entries(entries: list[CacheEntry]) -> None:
    for entry in entries:
        content = _DESCRIPTIONS.get(entry.kind, entry.kind)
        if entry.examples is not None:
            content = f"{entry.examples:,} examples"
        first_file, *other_files = entry.origin or ["?"]
        files = f"{first_file} and {len(other_files)} more" if other_files else first_file
        build_time = datetime.fromtimestamp(entry.built).isoformat(" ", "minutes")
        size = tqdm.format_sizeof(entry.size, "B")
        _print_entry(entry, f"{size:>7}  {build_time}  {content:>20}  {','.join(entry.fields)}  {files}")


def _verify_entries(entries: list[CacheEntry]) -> None:
    corrupt_keys = []
    for entry in entries:
        error_message = entry.verify()
        _print_entry(entry, error_message or ("ok" if entry.has_checksums else "has no checksums"))
        if error_message:
            corrupt_keys.append(entry.key[:_PRINTED_KEY_LENGTH])
    if corrupt_keys:
        raise ValueError(f"Remove the corrupt entries with: lit-seq cache remove {' '.join(corrupt_keys)}")


def _remove_entries(entries: list[CacheEntry]) -> None:
    for entry in entries:
        entry.remove()
        _print_entry(entry, "removed")


def _print_entry(entry: CacheEntry, text: str) -> None:
    print(f"{entry.key[:_PRINTED_KEY_LENGTH]}  {escape_unprintable(text)}")
