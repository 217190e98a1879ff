"""Plot the first table of docs/performance.md as docs/speed.svg: ``python -m benchmarks.chart``."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS_DIR = Path(__file__).parents[1] / "docs"


def main() -> None:
    table = re.search(r"(^\|.*\n)+", (DOCS_DIR / "performance.md").read_text(encoding="utf-8"), re.M)[0]
    # Text stays searchable, and a fixed salt makes the element ids reproducible.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lit_seq"})
    figure, axes = plt.subplots(figsize=(5, 4.5))
    for row in table.replace("`", "").splitlines()[2:]:
        workload, _, baseline, _, speedup = row.strip("| ").split(" | ")
        label = f"{workload} · {baseline}"
        axes.bar_label(axes.barh(label, float(speedup.rstrip("×")), color="#6f9fd8"), [speedup], padding=4)
    axes.set(title="Speedup over the baseline", xscale="log", xlim=(1, 130))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    figure.savefig(DOCS_DIR / "speed.svg", bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
