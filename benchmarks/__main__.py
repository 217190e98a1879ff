"""Run the benchmarks and print their results as Markdown tables."""

import argparse
import os
from importlib import import_module
from itertools import groupby
from pathlib import Path

from benchmarks.harness import Comparison, Metric

DEFAULT_SUITES = (
    "build",
    "subwords",
    "sources",
    "loading",
    "planning",
    "augment",
    "training",
    "toolkit",
    "features",
    "chats",
    "mixture",
)
TABLE_HEADERS = {
    Comparison: f"\n| Workload | lit_seq | Baseline | Baseline speed | Speedup | Target |\n{'| --- ' * 6}|",
    Metric: "\n| Metric | Value |\n| --- | --- |",
}


def format_throughput(amount: float, seconds: float, unit: str) -> str:
    value = amount / seconds
    scale, prefix = next(((s, p) for s, p in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= s), (1, ""))
    return f"{value / scale:.3g}{f' {prefix}' if unit == 'B' else f'{prefix} '}{unit}/s"


def format_row(result: Comparison | Metric) -> str:
    if isinstance(result, Metric):
        return f"| {result.name} | {result.value} |"
    throughput = format_throughput(result.amount, result.seconds, result.unit)
    first_cells = f"| {result.workload} | {throughput} | {result.baseline} |"
    target = f"{result.target:g}×" if result.target else ""
    if result.baseline_seconds is None:
        return f"{first_cells} not run | | {target} |"
    speedup = result.baseline_seconds / result.seconds
    suffix = ", missed" if speedup < (result.target or 0) else ""
    baseline_throughput = format_throughput(result.amount, result.baseline_seconds, result.unit)
    return f"{first_cells} {baseline_throughput} | {speedup:.1f}× | {target}{suffix} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"any of {', '.join(DEFAULT_SUITES)} (the default), build_scale, loading_scale, shards, "
        "examples, finetune, shards_scale, phases, object_storage, object_storage_scale and gpu",
    )
    parser.add_argument("--corpora", type=Path, default=os.environ.get("LIT_SEQ_CORPORA") or None)
    arguments = parser.parse_args()
    if arguments.corpora is None and arguments.suites != ["gpu"]:
        parser.error("`--corpora` or LIT_SEQ_CORPORA must name the directory of corpora, got neither.")
    corpora_dir = arguments.corpora and arguments.corpora.resolve()
    for suite in arguments.suites or DEFAULT_SUITES:
        print(f"\n### {suite}")
        results = import_module(f"benchmarks.{suite}").run_suite(corpora_dir)
        for result_type, table in groupby(results, type):
            print(TABLE_HEADERS[result_type])
            for result in table:
                print(format_row(result), flush=True)


if __name__ == "__main__":
    main()
