"""The GPU suite runs on the CPU at toy size, and reports missing baselines and failed rows."""

import re
import sys

import pytest

from benchmarks import gpu
from benchmarks.gpu_workload import TOY_SIZES


def test_gpu_suite_measures_every_row_but_a_missing_baseline(monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.setitem(sys.modules, "trl.data_utils", None)
    rows = {row.name: row.value for row in gpu.run_suite(None, "cpu")}

    assert re.match("CPU at toy size, .*; generated ids", rows["Setup"])
    assert rows["Llama, TRL packing"] == "not run: trl is not installed"
    assert rows["Llama, fastest lit_seq over fastest baseline"] == "not run"
    speeds = {}
    for name, value in rows.items():
        if match := re.fullmatch(r"(\d+) real tokens/s (\d+) per step", value.replace(",", "")):
            speeds[name] = int(match[1])
            assert int(match[2]) == pytest.approx(TOY_SIZES.max_tokens, rel=0.6), name
    assert len(speeds) == 9
    fastest, fastest_baseline = (
        max(
            speed
            for name, speed in speeds.items()
            if name.startswith("BERT") and ("datasets" in name) == is_baseline
        )
        for is_baseline in (False, True)
    )
    speedup = float(rows["BERT, fastest lit_seq over fastest baseline"].removesuffix("×"))
    assert speedup == pytest.approx(fastest / fastest_baseline, rel=0.02, abs=0.01)
    assert re.fullmatch(r"[\d.]+%", rows["BERT, Buckets over batches already on the device"])
    for name in gpu.TRANSFORMS:
        assert re.fullmatch(r"[1-9][\d,]* µs", rows[f"Host time per batch, {name}"])
        assert rows[f"Operations per batch, {name}"].startswith("0.0 host-to-device copies")


def test_failed_row_raises_only_after_the_later_rows(monkeypatch):
    measurements = [("first", lambda: 1 / 0), ("second", lambda: "measured")]
    monkeypatch.setattr(gpu, "iterate_measurements", lambda workload: measurements)
    rows = gpu.run_suite(None, "cpu")

    assert [next(rows).value, next(rows).value] == ["failed: ZeroDivisionError", "measured"]
    with pytest.raises(RuntimeError, match=r"These rows failed: \['first'\]"):
        next(rows)
