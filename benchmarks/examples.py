"""Run each example with three seeds, on one thread, and report its scores and its CPU time."""

import contextlib
import io
import runpy
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from benchmarks.harness import Metric

SEEDS = (0, 1, 2)
EXAMPLES_DIR = Path(__file__).parents[1] / "examples"
TREEBANK = "{0}/ud-english-ewt/en_ewt-ud-dev.conllu.gz {0}/ud-english-ewt/en_ewt-ud-test.conllu.gz"
INTENTS = "{0}/banking77/train.csv {0}/banking77/test.csv --accelerator cpu"
ARGUMENTS = {
    "intent_classifier": f"train {INTENTS}",
    "sentence_embedder": INTENTS,
    "tagger": TREEBANK,
    "dependency_parser": TREEBANK,
    "protein_lm": "{0}/ecoli-proteome/UP000000625_83333.fasta.gz",
    "ctc_recognizer": "",
    "extractive_qa": "",
    "translation": "source.txt target.txt",
    "dpo": "",
    "lora_chat": "",
    "masked_lm": "{0}/wikitext-2/valid.txt.gz",
    "packed_finetuning": "{0}/gsm8k/train.jsonl.gz",
}


def run_example(name: str, seed: int, corpora_dir: Path) -> object:
    """Return the result of the example's ``main``, which runs in the working directory."""
    if name == "translation":
        for file, language in (("source.txt", "deu"), ("target.txt", "eng")):
            lines = (corpora_dir / f"tatoeba/tatoeba.deu-eng.{language}").read_bytes().splitlines(True)
            Path(file).write_bytes(b"".join(lines[:200]))
    arguments = [argument.format(corpora_dir) for argument in ARGUMENTS[name].split()]
    result = runpy.run_path(str(EXAMPLES_DIR / f"{name}.py"))["main"]([*arguments, f"--seed={seed}"])
    if name != "translation":
        return result
    actual, expected = (Path(file).read_bytes().splitlines() for file in ("translations.txt", "target.txt"))
    return {"reproduced": sum(first == second for first, second in zip(actual, expected, strict=True))}


def format_scores(result: object) -> str:
    if isinstance(result, Mapping):
        return ", ".join(f"{name} {format_scores(value)}" for name, value in result.items())
    return " to ".join(map(format_scores, result)) if isinstance(result, tuple | list) else f"{result:.4g}"


def run_suite(corpora_dir: Path) -> Iterator[Metric]:
    torch.set_num_threads(1)  # the thread count changes the order of floating-point sums
    for name in ARGUMENTS:
        for seed in SEEDS:
            start_time = time.process_time()
            with (
                tempfile.TemporaryDirectory() as temp_dir,
                contextlib.chdir(temp_dir),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                scores = format_scores(run_example(name, seed, corpora_dir))
            yield Metric(f"{name}, seed {seed}", f"{scores}; {time.process_time() - start_time:.0f} CPU s")
