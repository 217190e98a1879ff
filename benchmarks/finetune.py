"""Fine-tune an encoder with ``lit-seq train`` and with the Hugging Face Trainer, at equal settings.

Each run is a new process with an empty cache. Its wall time covers the imports, tokenizing, training, one
checkpoint and the test. It uses one GPU if there is one, and else the CPU.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.__main__ import TABLE_HEADERS, format_row
from benchmarks.harness import Metric

REPOSITORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class Dataset:
    task: str
    train: str
    test: str
    metric: str
    column_override: str


@dataclass(frozen=True)
class Settings:
    model: str = "distilbert/distilbert-base-uncased"
    epochs: int = 3
    batch_size: int = 32
    learning_rate: float = 1e-4
    precision: str = "bf16-mixed"
    concurrent: bool = False
    """Run both tools at the same time, so that they share the load of a busy machine."""


class Result(NamedTuple):
    score: float
    seconds: float
    cpu_seconds: float
    margin: float | None
    """Half of the score's 95% bootstrap interval over the test examples. Only the baseline gives it."""

    def __str__(self) -> str:
        margin = "" if self.margin is None else f" ± {self.margin:.1%}"
        return f"{self.score:.2%}{margin} in {self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU time"


DATASETS = {
    "banking77": Dataset(
        "classifier", "train.csv", "test.csv", "accuracy", "data.fields.label.column=category"
    ),
    "wnut17": Dataset("tagger", "wnut17train.conll", "test.conll", "f1", "data.fields.tags.column=tag"),
}


def create_commands(dataset: Dataset, settings: Settings, seed: int) -> dict[str, list[str]]:
    """Return each tool's arguments to Python, for a directory that contains the dataset's files."""
    return {
        "lit_seq": [
            *("-m", "lit_seq", "train", f"model=hf_{dataset.task}", f"model.name='{settings.model}'"),
            *(f"data.train={dataset.train}", f"data.test={dataset.test}", dataset.column_override),
            *("batching=grouped", f"data.batching.max_rows={settings.batch_size}", f"seed={seed}"),
            *(f"model.learning_rate={settings.learning_rate}", f"trainer.max_epochs={settings.epochs}"),
            *("checkpoint.every_n_train_steps=1000000", "trainer.enable_progress_bar=false"),
            f"trainer.precision={settings.precision}",
            "trainer.deterministic=false",  # as the baseline
        ],
        "Trainer": [
            *(
                "-m",
                "benchmarks.finetune_baseline",
                dataset.task,
                settings.model,
                dataset.train,
                dataset.test,
            ),
            *(f"--seed={seed}", f"--epochs={settings.epochs}", f"--batch-size={settings.batch_size}"),
            *(f"--learning-rate={settings.learning_rate}", f"--precision={settings.precision}"),
        ],
    }


def time_run(arguments: list[str], files: dict[str, Path], metric: str) -> Result:
    """Run Python in a new directory with links to ``files``, and return its test score and times."""
    with tempfile.TemporaryDirectory() as directory:
        for name, path in files.items():
            Path(directory, name).symlink_to(path)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(REPOSITORY), *filter(None, sys.path)]),
            "LIT_SEQ_CACHE": f"{directory}/cache",
            "HF_DATASETS_CACHE": f"{directory}/cache",
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        }
        start_time = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        raise RuntimeError(f"{arguments} failed with the wait status {status}:\n{output[-3000:]}")
    score, margin = re.findall(rf"test/(?:{metric}|score) ([\d.]+)(?: margin (\S+))?", output)[-1]
    return Result(float(score), seconds, usage.ru_utime + usage.ru_stime, float(margin) if margin else None)


def run_suite(
    corpora_dir: Path,
    settings: Settings = Settings(),
    seeds: Sequence[int] = (0, 1, 2),
    names: Sequence[str] = tuple(DATASETS),
) -> Iterator[Metric]:
    for name in names:
        dataset = DATASETS[name]
        test_name = "emerging.test.annotated" if name == "wnut17" else dataset.test
        files = {
            dataset.train: corpora_dir / name / dataset.train,
            dataset.test: corpora_dir / name / test_name,
        }
        results: dict[str, list[Result]] = {}
        for seed in seeds:
            commands = create_commands(dataset, settings, seed)
            with ThreadPoolExecutor(len(commands) if settings.concurrent else 1) as pool:
                runs = pool.map(partial(time_run, files=files, metric=dataset.metric), commands.values())
                for tool, result in zip(commands, runs, strict=True):
                    results.setdefault(tool, []).append(result)
                    yield Metric(f"{name}, {tool}, seed {seed}", str(result))
        summaries = {}
        for tool, tool_results in results.items():
            scores, seconds, cpu_seconds, _ = zip(*tool_results, strict=True)
            summaries[tool] = Result(mean(scores), median(seconds), median(cpu_seconds), None)
            yield Metric(f"{name}, {tool}, mean {dataset.metric} and median times", str(summaries[tool]))
        yield Metric(
            f"{name}, speedup", f"{summaries['Trainer'].seconds / summaries['lit_seq'].seconds:.2f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("corpora", type=Path, help="the directory that contains banking77/ and wnut17/")
    parser.add_argument("--model", default=Settings.model, help="a Hub name or a directory")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=Settings.epochs)
    parser.add_argument("--batch-size", type=int, default=Settings.batch_size)
    parser.add_argument("--learning-rate", type=float, default=Settings.learning_rate)
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"], default=Settings.precision)
    parser.add_argument("--concurrent", action="store_true", help="run both tools at the same time")
    arguments = parser.parse_args()
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model
    settings = Settings(
        model,
        arguments.epochs,
        arguments.batch_size,
        arguments.learning_rate,
        arguments.precision,
        arguments.concurrent,
    )
    print(TABLE_HEADERS[Metric])
    for result in run_suite(arguments.corpora.resolve(), settings, arguments.seeds, arguments.datasets):
        print(format_row(result), flush=True)


if __name__ == "__main__":
    main()
