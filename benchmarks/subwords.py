"""Time a whole build with a pretrained tokenizer, against ``datasets.map`` and the engine alone.

The English and Chinese corpora are Debian's: ``apt-get install dict-gcide fortunes-zh manpages-zh``.
"""

import gzip
import json
import re
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import datasets
import torch
import transformers

from benchmarks.build import build_store, compare_builds, write_lines
from benchmarks.harness import Comparison, Metric, read_decompressed, time_functions
from lit_seq.fields import Text

# The model, its engine, and the target speedups over `datasets.map` by corpus.
TOKENIZERS = {
    "BPE (RoBERTa)": ("FacebookAI/roberta-base", "gigatoken", {"English": 17}),
    "WordPiece (BERT)": ("google-bert/bert-base-uncased", "tokie", {"English": 10, "Chinese": 3}),
    "Unigram (T5)": ("google-t5/t5-small", "tokie", {"English": 6, "Chinese": 3}),
}
SHARE_DIR = Path("/usr/share")
CODE_BYTES = 35_000_000
LARGE_COPY_COUNT = 8


def read_english() -> list[str]:
    """Return the paragraphs of the Collaborative International Dictionary of English."""
    text = gzip.decompress((SHARE_DIR / "dictd/gcide.dict.dz").read_bytes()).decode(errors="ignore")
    return [" ".join(words) for words in map(str.split, text.split("\n\n")) if words]


def read_code() -> Iterator[str]:
    """Yield torch's Python files, up to `CODE_BYTES`."""
    byte_count = 0
    for path in sorted(Path(torch.__file__).parent.rglob("*.py")):
        if byte_count < CODE_BYTES and (text := path.read_text(encoding="utf-8")).strip():
            byte_count += len(text)
            yield text


def read_chinese() -> list[str]:
    """Return the distinct lines of the fortunes and manual pages that are mostly Chinese characters."""
    paths = [SHARE_DIR / "games/fortunes/chinese", *sorted(SHARE_DIR.glob("man/zh_*/*/*.gz"))]
    text = "\n".join(read_decompressed(path).decode(errors="ignore") for path in paths)
    lines = dict.fromkeys(re.sub(r"\x1b\[[\d;]*m", "", text).splitlines())
    return [line for line in lines if 3 * len(re.findall("[\u4e00-\u9fff]", line)) > len(line)]


def time_engine(engine: str, content: str, texts: list[str]) -> tuple[float, float]:
    """Return the minimum seconds to load the engine, and to encode ``texts`` with it on all cores."""
    module, timings = import_module(engine), []
    for _ in range(3):
        start_time = time.perf_counter()
        if engine == "gigatoken":
            encode = module.Tokenizer.from_json(content).encode_batch
        else:
            encode = module.Tokenizer.json(content).batch
        load_time = time.perf_counter()
        encode(texts)
        timings.append((load_time - start_time, time.perf_counter() - load_time))
    load_seconds, encode_seconds = map(min, zip(*timings, strict=True))
    return load_seconds, encode_seconds


def compare_large_build(texts: list[str], path: Path) -> Comparison:
    """Compare a build with gigatoken alone, on a corpus for which loading the tokenizer is a small part."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZERS["BPE (RoBERTa)"][0])
    byte_count = write_lines(path, texts).stat().st_size
    (seconds,) = time_functions(lambda: build_store([path], Text(tokenizer=tokenizer)), repeats=3)
    _, engine_seconds = time_engine("gigatoken", tokenizer.backend_tokenizer.to_str(), texts)
    workload = f"BPE (RoBERTa): English {LARGE_COPY_COUNT} times, {byte_count / 1e6:.0f} MB"
    return Comparison(workload, "gigatoken alone", "B", byte_count, seconds, engine_seconds, 0.6)


def run_suite(corpora_dir: Path) -> Iterator[Comparison | Metric]:
    datasets.disable_progress_bars()
    corpora = {"English": read_english(), "Code": list(read_code()), "Chinese": read_chinese()}
    with tempfile.TemporaryDirectory() as temp_dir:
        for corpus, texts in corpora.items():
            if corpus == "Code":
                path = write_lines(Path(temp_dir, "code.jsonl"), [json.dumps({"text": t}) for t in texts])
            else:
                path = write_lines(Path(temp_dir, f"{corpus}.txt"), texts)
            yield compare_builds(f"Words: {corpus}, {path.stat().st_size / 1e6:.0f} MB", [path], None, 12, 4)
            for family, (model_name, engine, targets) in TOKENIZERS.items():
                tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
                workload = f"{family}: {corpus}, {path.stat().st_size / 1e6:.0f} MB"
                yield (result := compare_builds(workload, [path], tokenizer, targets.get(corpus)))
                load_seconds, seconds = time_engine(engine, tokenizer.backend_tokenizer.to_str(), texts)
                target = 0.6 if engine == "gigatoken" else None
                for name, total in (
                    (f"{engine} alone", seconds),
                    ("the same, with loading", load_seconds + seconds),
                ):
                    yield Comparison(workload, name, "B", result.amount, result.seconds, total, target)
        yield compare_large_build(corpora["English"] * LARGE_COPY_COUNT, Path(temp_dir, "large.txt"))
