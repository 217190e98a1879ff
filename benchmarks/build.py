"""Time building a store with a cold cache, against fairseq and ``tokenizers`` with ``datasets.map``.

fairseq requires an older Python, so it runs under the interpreter that ``LIT_SEQ_FAIRSEQ_PYTHON`` names.
"""

import gzip
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import tokenizers

from benchmarks.harness import NOVELS, SPEECHES, VERSE, Comparison, Metric, read_decompressed, time_functions
from lit_seq.build import Builder
from lit_seq.fields import Text
from lit_seq.sources import JsonLines, PlainText
from lit_seq.store import Store

FAIRSEQ_SCRIPT = """
import sys, time
from fairseq import options
from fairseq_cli import preprocess
arguments = options.get_preprocessing_parser().parse_args(sys.argv[1:])
start_time = time.perf_counter()
preprocess.main(arguments)
print(time.perf_counter() - start_time)
"""


def read_lines(corpora_dir: Path, pattern: str) -> list[str]:
    texts = (read_decompressed(path).decode("utf-8-sig") for path in sorted(corpora_dir.glob(pattern)))
    return [line.rstrip("\r") for text in texts for line in text.split("\n") if line.strip()]


def write_lines(path: Path, lines: list[str]) -> Path:
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def copy_without_bom(path: Path, output_dir: Path) -> Path:
    """Copy a gzip file without its byte-order mark, which the baseline would read as text."""
    (output_dir / path.name).write_bytes(gzip.compress(read_decompressed(path).decode("utf-8-sig").encode()))
    return output_dir / path.name


def write_corpora(corpora_dir: Path, output_dir: Path) -> dict[str, list[Path]]:
    """Write the corpus of each workload, and return the files by corpus name."""
    novels, rng = read_lines(corpora_dir, NOVELS), np.random.default_rng(0)
    words = " ".join(novels).split()
    rare_words = np.array([f"{word}{index}" for index, word in enumerate(words[: 10**6])], object)
    mixed_words = rng.permutation(np.concatenate([rare_words, np.array(words[: 3 * 10**6], object)]))
    cjk_lines = read_lines(corpora_dir, "ntrex/*zho*") + read_lines(corpora_dir, "tatoeba/*.jpn")
    # Each line joins parts of two sentences, so that the corpus is large and its lines are distinct.
    index_pairs = rng.integers(len(cjk_lines), size=(80_000, 2))
    return {
        "novels": [write_lines(output_dir / "novels.txt", novels)],
        "novels, 39 gzip files": [copy_without_bom(p, output_dir) for p in sorted(corpora_dir.glob(NOVELS))],
        "short lines": [
            write_lines(
                output_dir / "short.txt", [" ".join(words[i : i + 6]) for i in range(0, 3 * 10**6, 6)]
            )
        ],
        "long lines": [write_lines(output_dir / "long.txt", read_lines(corpora_dir, SPEECHES))],
        "Chinese and Japanese": [
            write_lines(
                output_dir / "cjk.txt", [cjk_lines[i][:20] + cjk_lines[j][-20:] for i, j in index_pairs]
            )
        ],
        "a million distinct words": [
            write_lines(output_dir / "rare.txt", list(map(" ".join, mixed_words.reshape(-1, 40))))
        ],
        "2,000 small files": [
            write_lines(output_dir / f"{i}.txt", novels[i * 10 : i * 10 + 10]) for i in range(2000)
        ],
        "1 MB": [write_lines(output_dir / "verse.txt", read_lines(corpora_dir, VERSE))],
    }


def count_bytes(paths: list[Path]) -> int:
    return sum(len(read_decompressed(path)) for path in paths)


def build_store(paths: list[Path], field: Text) -> Store:
    with tempfile.TemporaryDirectory() as cache_dir:
        source = (JsonLines if paths[0].suffix == ".jsonl" else PlainText)(paths)
        return Builder({"text": field}, cache_dir).fit([source])[1][0]


def build_dataset(paths: list[Path], tokenizer: tokenizers.Tokenizer | None) -> datasets.Dataset:
    """Run the baseline in its fastest configuration: tokenizer threads, and no offsets, masks or word ids."""
    with tempfile.TemporaryDirectory() as cache_dir:
        names = list(map(str, paths))
        if paths[0].suffix == ".jsonl":
            dataset = datasets.Dataset.from_json(names, cache_dir=cache_dir)
        else:
            dataset = datasets.Dataset.from_text(names, cache_dir=cache_dir, encoding="utf-8-sig")
        if tokenizer is None:
            tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            trainer = tokenizers.trainers.WordLevelTrainer(
                vocab_size=10**8, special_tokens=["<unk>"], show_progress=False
            )
            tokenizer.train_from_iterator((batch["text"] for batch in dataset.iter(1000)), trainer)
        return dataset.map(
            lambda batch: {"input_ids": [row.ids for row in tokenizer.encode_batch_fast(batch["text"])]},
            batched=True,
            remove_columns="text",
            new_fingerprint="ids",  # otherwise `map` pickles the tokenizer to hash it
        )


def time_fairseq(path: Path) -> float | None:
    """Return the seconds of ``fairseq-preprocess`` without its imports, or None without an interpreter."""
    if not (python := os.environ.get("LIT_SEQ_FAIRSEQ_PYTHON")):
        return None
    with tempfile.TemporaryDirectory() as output_dir:
        command = [python, "-c", FAIRSEQ_SCRIPT, "--only-source", f"--workers={os.cpu_count()}"]
        output = subprocess.check_output([*command, "--trainpref", path, "--destdir", output_dir], text=True)
    return float(output.splitlines()[-1])


def compare_builds(
    workload: str, paths: list[Path], tokenizer: object, target: float | None, repeats: int = 2
) -> Comparison:
    field, backend, outputs = Text(tokenizer=tokenizer), getattr(tokenizer, "backend_tokenizer", None), {}
    times = time_functions(
        lambda: outputs.update(store=build_store(paths, field)),
        lambda: outputs.update(dataset=build_dataset(paths, backend)),
        repeats=repeats,
    )
    actual = outputs["store"].columns["text"].values
    expected = outputs["dataset"].data["input_ids"].combine_chunks().flatten().to_numpy()
    if len(actual) != len(expected) or (backend and not np.array_equal(actual, expected)):
        raise AssertionError(f"{workload}: the token ids differ from the baseline's.")
    return Comparison(workload, "tokenizers + datasets.map", "B", count_bytes(paths), *times, target)


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as temp_dir:
        corpora = write_corpora(corpora_dir, Path(temp_dir))
        for name, paths in corpora.items():
            yield (result := compare_builds(f"Words: {name}", paths, None, 12, repeats=4))
            if name == "novels":
                seconds = time_fairseq(*paths)
                yield Comparison(result.workload, "fairseq", "B", result.amount, result.seconds, seconds, 10)

        novels = corpora["novels"]
        for tokenizer in ("chars", "bytes", "bpe"):
            (seconds,) = time_functions(partial(build_store, novels, Text(tokenizer=tokenizer)), repeats=2)
            throughput = count_bytes(novels) / seconds / 1e6
            yield Metric(f"Building the novels with {tokenizer=}", f"{throughput:.0f} MB/s")
        builder = Builder({"text": Text()}, Path(temp_dir, "cache"))
        (seconds,) = time_functions(lambda: builder.fit([PlainText(novels)]))
        yield Metric("Opening the novels and their vocabulary from a warm cache", f"{seconds * 1e3:.0f} ms")
