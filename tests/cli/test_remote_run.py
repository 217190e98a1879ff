"""Run directories and checkpoints at URLs."""

import csv
import io
import re
import signal
from pathlib import Path

import fsspec
import pytest
import torch
from s3_server import SECRET_KEY, fail_first_attempts

from lit_seq import Encoder, SequenceDataModule
from lit_seq.callbacks import AtomicCheckpointIO

CHECKPOINT_URL = "s3://corpus/run/checkpoints/last.ckpt"


def load_weights(data):
    return torch.load(io.BytesIO(data), weights_only=True)["state_dict"]


def test_run_in_bucket_resumes_despite_faults_and_equals_local_run(s3_server, run_cli, train_arguments):
    arguments = [*train_arguments, "trainer.log_every_n_steps=1", "model.dropout=0.1"]
    run_cli(*arguments, "root_dir=s3://corpus/runs", "trainer.max_steps=3")
    fail_reads = fail_first_attempts(["corrupt", 503, "truncate"], "GET", ".ckpt")
    fail_writes, fail_stats = (fail_first_attempts([503], method, ".ckpt") for method in ("PUT", "HEAD"))
    s3_server.select_fault = lambda *each: fail_reads(*each) or fail_writes(*each) or fail_stats(*each)
    run_cli(*arguments, "root_dir=s3://corpus/runs", "trainer.max_steps=6")
    s3_server.select_fault = lambda *request: None
    s3_server.filesystem.invalidate_cache()
    (run_url,) = (f"s3://{path}" for path in s3_server.filesystem.ls("corpus/runs", detail=False))

    files = {
        path.split("/", 3)[3]: data for path, data in s3_server.filesystem.cat(f"{run_url}/**/*.*").items()
    }
    assert {"config.yaml", "logs/version_0/metrics.csv", "logs/version_1/metrics.csv"} <= files.keys()
    resumed_metrics = csv.DictReader(io.StringIO(files["logs/version_1/metrics.csv"].decode()))
    assert min(int(row["step"]) for row in resumed_metrics) == 3
    assert not any(SECRET_KEY.encode() in data for data in files.values())
    assert sorted(path.name for path in Path().iterdir()) == ["corpus.txt", "default-cache"]
    run_cli(*arguments, "run_dir=local", "trainer.max_steps=6")
    expected = load_weights(Path("local/checkpoints/last.ckpt").read_bytes())
    torch.testing.assert_close(load_weights(files["checkpoints/last.ckpt"]), expected, rtol=0, atol=0)

    for name, checkpoint in ("remote.txt", run_url), ("local.txt", "local"):
        run_cli("predict", f"checkpoint={checkpoint}", "input=corpus.txt", f"output={name}")
    assert Path("remote.txt").read_text() == Path("local.txt").read_text()


def test_prepared_source_in_bucket_is_not_downloaded_to_train(
    run_cli, train_arguments, tmp_path, monkeypatch
):
    root_url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put_file("corpus.txt", f"{root_url}/corpus.txt")
    data = [
        f"data.train={root_url}/corpus.txt",
        f"data.cache_dir={root_url}/cache",
        "data.local_cache_size=1MB",
    ]
    assert f"in {root_url}/cache/stores/" in run_cli("prepare", *data)
    monkeypatch.setenv("LIT_SEQ_CACHE", str(tmp_path / "other"))
    run_cli(*train_arguments, *data, "trainer.max_steps=1")
    assert list(Path("other").glob("remote/*/stores/*"))
    assert not list(Path("other").rglob("corpus.txt"))


@pytest.mark.slow
def test_job_killed_on_two_ranks_resumes_from_bucket_on_another_machine(
    s3_server, run_python, run_cli, train_arguments, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    arguments = [*train_arguments, "data.val=0.1", "trainer.max_steps=8", "checkpoint.every_n_train_steps=4"]
    arguments += ["+callbacks.kill._target_=fault_injection.KillCallback"]
    remote = [
        *arguments,
        "data.cache_dir=s3://corpus/cache",
        "data.local_cache_size=0",
        "run_dir=s3://corpus/run",
    ]
    run_cli(*arguments, "trainer.accumulate_grad_batches=2", "run_dir=local")
    run_python(
        "-m", "lit_seq", *remote, "trainer.devices=2", expected_status=-signal.SIGKILL, KILL_AT_STEP="6"
    )
    assert torch.load(io.BytesIO(s3_server.filesystem.cat(CHECKPOINT_URL)))["global_step"] == 4
    Path("corpus.txt").unlink()
    monkeypatch.setenv("LIT_SEQ_CACHE", str(Path("other").absolute()))
    run_cli(*remote, "trainer.accumulate_grad_batches=2")
    expected = load_weights(Path("local/checkpoints/last.ckpt").read_bytes())
    torch.testing.assert_close(
        load_weights(s3_server.filesystem.cat(CHECKPOINT_URL)), expected, rtol=0, atol=1e-5
    )


def test_from_checkpoint_reads_url_without_its_weights(s3_server, corpus):
    data = SequenceDataModule("corpus.txt")
    checkpoint = {"lit_seq": data.state_dict(), "state_dict": {"weight": torch.ones(4 << 20)}}
    AtomicCheckpointIO().save_checkpoint(checkpoint, CHECKPOINT_URL)
    s3_server.requests.clear()
    assert SequenceDataModule.from_checkpoint(CHECKPOINT_URL).vocab() == data.vocab()
    ranges = [re.findall(r"\d+", header) for method, _, header in s3_server.requests if method == "GET"]
    assert sum(int(stop) - int(start) for start, stop in ranges) < 4 << 20
    assert Encoder.from_checkpoint(CHECKPOINT_URL) is not None


@pytest.mark.parametrize("fault", ["corrupt", "truncate"])
def test_persistently_corrupt_checkpoint_is_not_loaded(s3_server, fault):
    writer = AtomicCheckpointIO()
    writer.save_checkpoint({"weight": torch.ones(10_000)}, CHECKPOINT_URL)
    s3_server.select_fault = lambda method, *_: fault if method == "GET" else None
    with pytest.raises(OSError, match=f"{CHECKPOINT_URL} is corrupt"):
        writer.load_checkpoint(CHECKPOINT_URL, weights_only=True)


def test_outage_does_not_restart_run_at_step_zero(s3_server, get_cli_error, train_arguments, monkeypatch):
    monkeypatch.setattr("lit_seq.core.filesystems.RETRY_TIMEOUT_SECONDS", 0.05)
    s3_server.select_fault = lambda method, path, _: 503 if path.endswith(".ckpt") else None
    assert f"Cannot access {CHECKPOINT_URL}" in get_cli_error(*train_arguments, "run_dir=s3://corpus/run")


@pytest.mark.parametrize("key", ["root_dir", "run_dir", "resume"])
def test_url_with_credentials_is_rejected(s3_server, get_cli_error, train_arguments, key):
    message = get_cli_error(*train_arguments, f"{key}='s3://key:SECRET@corpus/a'")
    assert "must be a URL without credentials" in message
    assert "SECRET" not in message


@pytest.mark.slow
def test_sweep_writes_no_local_directory_for_url(run_cli, train_arguments, tmp_path):
    root_url = f"memory://{tmp_path.name}"
    run_cli(*train_arguments, f"root_dir={root_url}", "seed=0,1", "trainer.max_steps=1", "-m")
    assert len(fsspec.filesystem("memory").glob(f"{root_url}/*/checkpoints/last.ckpt")) == 2
    assert not list(Path().glob("memory*"))


def test_url_as_report_is_rejected(get_cli_error, corpus):
    message = get_cli_error("inspect", "data.train=corpus.txt", "output=memory://reports/a.html")
    assert "`output` must be a local path" in message
