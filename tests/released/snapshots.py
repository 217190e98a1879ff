"""Batches as flat JSON objects that give a readable diff, and their comparison."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch


def take_snapshot(value, key=""):
    """Flatten nested containers to ``{dotted key: text}``, with one key for each row of a tensor."""
    if isinstance(value, torch.Tensor | np.ndarray):
        header = f"{type(value).__name__} {value.dtype} {list(value.shape)}"
        if value.ndim < 2:
            return {key: f"{header} {value.tolist()}"}
        return {key: header} | {f"{key}[{index}]": str(row) for index, row in enumerate(value.tolist())}
    if isinstance(value, Mapping):
        snapshot = {}
        for name, item in value.items():
            snapshot |= take_snapshot(item, f"{key}.{name}" if key else str(name))
        return snapshot
    if isinstance(value, list | tuple):
        return {key: f"{type(value).__name__} [{len(value)}]"} | take_snapshot(dict(enumerate(value)), key)
    return {key: repr(value)}


def assert_snapshots_match(actual, expected):
    """Compare two lists of snapshots on the keys of ``expected``, so that a later release may add keys."""
    assert expected, "the list of expected snapshots is empty"
    for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=False)):
        differences = [
            f"{key}\n  expected: {value}\n  actual:   {actual_item.get(key)}"
            for key, value in expected_item.items()
            if actual_item.get(key) != value
        ]
        assert not differences, f"snapshot {index} differs:\n" + "\n".join(differences)
    assert len(actual) == len(expected), f"expected {len(expected)} snapshots, got {len(actual)}"


def read_expected(name):
    """Read ``expected/NAME.json`` under the working directory."""
    return json.loads(Path("expected", f"{name}.json").read_text("utf-8"))


def write_expected(name, value):
    """Write ``expected/NAME.json`` under the working directory."""
    Path("expected").mkdir(exist_ok=True)
    Path("expected", f"{name}.json").write_text(json.dumps(value, indent=1), "utf-8")
