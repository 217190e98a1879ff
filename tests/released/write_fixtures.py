"""Write the compatibility fixtures of a release, with that release installed.

Run it outside the development checkout, with the Python of an environment that has the release:

    PYTHONPATH=CHECKOUT/tests python -m released.write_fixtures RELEASE_CHECKOUT CHECKOUT/tests/released/vX_Y

The tests read every ``v*`` directory. Never regenerate that of an earlier release with later code.
"""

import argparse
import csv
import gzip
import json
import os
import random
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from hydra import compose, initialize_config_module
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from released import scenarios
from released.snapshots import take_snapshot, write_expected

import lit_seq
from lit_seq.inspection import replay
from lit_seq.store import save_object, write_records
from lit_seq.vocab import VocabularyBuilder, special_tokens

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "on",
    "mat",
    "river",
    "Oslo",
    "café",
    "東京",
    "runs",
    "<pad>",
    "blue",
]
DATA_OVERRIDES = {
    "mixture": "data.train.corpora={books: books.txt, web: web.txt}",
    "translation": "data.train={source: train.de, target: train.en}",
}


def generate_records(count, seed):
    generator = random.Random(seed)
    records = []
    for _ in range(count):
        words = generator.choices(WORDS, range(len(WORDS), 0, -1), k=generator.randint(2, 12))
        records.append(
            {
                "text": " ".join(words),
                "answer": " ".join(generator.choices(WORDS, k=generator.randint(1, 4))),
                "tags": generator.choices(["O", "LOC", "PER"], k=len(words)),
                "heads": [generator.randrange(len(words)) for _ in words],
                "notes": [generator.randint(50, 80) for _ in words],
                "score": generator.randrange(20) / 4,
                "label": generator.choice(["neg", "pos"]),
            }
        )
    return records


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def write_corpora():
    records = generate_records(36, seed=0)
    write_lines("train.jsonl", map(json.dumps, records))
    write_lines("val.jsonl", map(json.dumps, generate_records(10, seed=1)))
    write_lines("small.txt", [record["text"] for record in generate_records(7, seed=2)])
    write_lines("corpus.txt", [record["text"] for record in records])
    Path("train.txt.gz").write_bytes(gzip.compress(Path("corpus.txt").read_bytes(), mtime=0))
    pq.write_table(pa.Table.from_pylist(records), "train.parquet")
    with Path("train.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["text", "answer", "label"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(records)
    sentences = [zip(record["text"].split(), record["tags"], strict=True) for record in records]
    write_lines("train.conll", ["".join(f"{word}\t{tag}\n" for word, tag in pairs) for pairs in sentences])
    sequences = ["".join("ACGT"[note % 4] for note in record["notes"]) for record in records]
    write_lines("train.fasta", [f">id{index}\n{sequence}" for index, sequence in enumerate(sequences)])


def write_cache():
    for name in scenarios.CACHE_SCENARIOS:
        write_expected(f"cache_{name}", scenarios.snapshot_cached_batches(name))


def write_saved_files():
    Path("saved").mkdir()
    specials = special_tokens(bos=True, eos=True, lists=True, mask=True, sentinels=2)
    vocab = VocabularyBuilder().add(Path("corpus.txt").read_text("utf-8").split()).build(specials=specials)
    vocab.save("saved/vocab.json")
    torch.save(vocab.state(), "saved/vocab_state.pt")
    write_expected(
        "vocabulary",
        {
            "tokens": list(map(str, vocab)),
            "roles": dict(vocab.roles),
            "counts": list(map(int, vocab.counts)),
            "fingerprint": vocab.fingerprint,
        },
    )
    write_records("saved/all.records", scenarios.make_records())
    save_object(scenarios.make_object(), "saved/object.pt")


def write_loop_state(name):
    data = scenarios.make_data(name)
    loader = data.train_dataloader()
    snapshots = []
    for epoch in range(3):
        for index, batch in enumerate(loader):
            snapshots.append(take_snapshot(data.on_after_batch_transfer(batch, 0)))
            if (epoch, index) == (1, 1):
                torch.save({"data": data.state_dict(), "loader": loader.state_dict()}, f"saved/{name}.pt")
                snapshots.clear()
    write_expected(f"loop_{name}", snapshots)


def write_checkpoint(name):
    directory = Path("scratch_checkpoints", name)
    callback = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    snapshots = scenarios.run_training(name, callbacks=[callback])
    Path("checkpoints").mkdir(exist_ok=True)
    shutil.copy(directory / f"step={scenarios.CHECKPOINT_STEP}.ckpt", f"checkpoints/{name}.ckpt")
    next_batch = snapshots["train"][scenarios.CHECKPOINT_STEP * scenarios.ACCUMULATION.get(name, 1)]
    assert next_batch["trainer.epoch"] == "0", f"the checkpoint of {name} is not mid-epoch"
    assert replay(scenarios.make_data(name), 0, checkpoint=f"checkpoints/{name}.ckpt").batches
    snapshots["encoder"] = scenarios.snapshot_encoder(name)
    snapshots["restored"] = scenarios.snapshot_restored_data(name)
    write_expected(f"checkpoint_{name}", snapshots)


def write_cli_runs(name):
    overrides = scenarios.CLI_SCENARIOS[name]
    for parent, steps in (("cli", scenarios.CLI_SAVED_STEP), ("scratch_cli", scenarios.CLI_FINAL_STEP)):
        Path(parent, name).mkdir(parents=True)
        for corpus in ("corpus.txt", "small.txt"):
            shutil.copy(corpus, Path(parent, name))
        with chdir(Path(parent, name)):
            scenarios.run_command("train", *overrides, f"trainer.max_steps={steps}")
    weights = {
        path.parent.name: scenarios.read_last_checkpoint(path.parent)["state_dict"]
        for path in Path("scratch_cli", name).glob("runs/*/config.yaml")
    }
    torch.save(weights, f"expected/cli_{name}.pt")
    outputs = {}
    with chdir(Path("cli", name)):
        for run_name in weights:
            outputs[run_name] = {
                "predictions": scenarios.run_predict(run_name),
                "replay": scenarios.run_replay(name, run_name),
            }
    write_expected(f"cli_{name}", outputs)


def describe_run(overrides):
    """Return the directory name and the ``config.yaml`` of ``lit-seq train``, without training."""
    from lit_seq.cli.run_directory import RunDirectory  # private: adapt this function to the release

    with initialize_config_module("lit_seq.conf", version_base="1.3"):
        config = compose("lit_seq", overrides)
    directory = RunDirectory(config).path
    config.run_dir = str(directory)
    return {"overrides": overrides, "name": directory.name, "config": OmegaConf.to_yaml(config)}


def write_run_configs(output_directory):
    for name in ("plain", "causal_packing"):
        run = describe_run([*scenarios.CLI_SCENARIOS[name], f"trainer.max_steps={scenarios.CLI_SAVED_STEP}"])
        assert Path("cli", name, "runs", run["name"], "config.yaml").read_text("utf-8") == run["config"]
    runs = [describe_run([])]
    for group in ("data", "batching", "augment", "model", "trainer", "callbacks"):
        options = sorted((files("lit_seq.conf") / group).glob("*.yaml"))
        assert options, f"the config group {group} has no options"
        for path in options:
            selection = f"[{path.stem}]" if group in ("augment", "callbacks") else path.stem
            overrides = [f"{group}={selection}", DATA_OVERRIDES.get(path.stem, "data.train=corpus.txt")]
            runs.append(describe_run(overrides))
    (output_directory / "run_configs.json").write_text(json.dumps(runs, indent=1) + "\n", "utf-8")


def write_programs(release, output_directory):
    (output_directory / "docs").mkdir(exist_ok=True)
    for page in [release / "README.md", *release.glob("docs/*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
            (output_directory / "docs" / f"{page.stem}.py").write_text("\n".join(blocks), "utf-8")
    (output_directory / "hydra_app").mkdir(exist_ok=True)
    for name in ("app.py", "config.yaml"):
        shutil.copy(release / "examples/hydra_app" / name, output_directory / "hydra_app")


def write_archive(path, forbidden_paths):
    """Archive the working directory, except for ``scratch_*``, without owners or timestamps."""
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted(Path().rglob("*")):
            if file.is_file() and not file.parts[0].startswith("scratch_"):
                for forbidden in forbidden_paths:
                    assert os.fsencode(forbidden) not in file.read_bytes(), f"{file} contains {forbidden}"
                member = tarfile.TarInfo(file.as_posix())
                member.size = file.stat().st_size
                with file.open("rb") as content:
                    archive.addfile(member, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="the checkout of the release")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    release, output_directory = arguments.release.resolve(), arguments.output_directory.resolve()
    package = Path(lit_seq.__file__).resolve().parent
    for path in (release / "lit_seq").rglob("*.py"):
        imported = package / path.relative_to(release / "lit_seq")
        assert imported.read_bytes() == path.read_bytes(), f"{imported} differs from the release's {path}"
    print(f"Writing fixtures with {lit_seq.__file__}")
    output_directory.mkdir(exist_ok=True)
    (output_directory / ".gitattributes").write_text("* -text\n")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["LIT_SEQ_CACHE"] = str(Path("scratch_cache").resolve())
        write_corpora()
        write_cache()
        write_saved_files()
        for name in scenarios.LOOP_SCENARIOS:
            write_loop_state(name)
        for name in scenarios.CHECKPOINT_SCENARIOS:
            write_checkpoint(name)
        for name in scenarios.CLI_SCENARIOS:
            write_cli_runs(name)
        write_run_configs(output_directory)
        write_programs(release, output_directory)
        write_archive(output_directory / "fixtures.tar.xz", [release, sys.prefix, Path(__file__).parents[2]])


if __name__ == "__main__":
    main()
