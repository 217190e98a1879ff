"""Measure training speed and the cost of a batch on a GPU. Without one, run on the CPU at toy size."""

import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_baselines import iterate_mlm_steps, iterate_trl_steps
from benchmarks.gpu_workload import TOY_SIZES, MicroBatch, Sizes, Workload
from benchmarks.harness import Metric
from lit_seq import Buckets, Packing
from lit_seq import augment as A
from lit_seq.attention import disable_cudnn_attention
from lit_seq.labels import select_labels

OPTIONAL_PACKAGES = ("datasets", "trl", "accelerate")
SIMULATED_STEP_SECONDS = 0.003  # long enough to start the prefetch thread


def iterate_steps(
    workload: Workload,
    model: nn.Module,
    *,
    attention: str | None = None,
    transform: type = A.MaskTokens,
    labeled_only: bool = False,
    force_cudnn: bool = False,
) -> Iterator[list[MicroBatch]]:
    """Yield lit_seq's steps: packed in the format ``attention``, or from `Buckets` if that is None."""
    length, max_tokens = workload.sizes.max_length, workload.sizes.max_tokens
    batching = Packing(length, max_tokens, attention=attention) if attention else Buckets(max_tokens)
    data = workload.create_datamodule(batching, transform())
    data.configure_for_model(model)
    with closing(data.iterate_batches("train", device=workload.device)) as batches:
        for batch in batches:
            if force_cudnn:  # `iterate_batches` has disabled it, and restores the setting when it closes
                torch.backends.cuda.enable_cudnn_sdp(True)
            labeled = select_labels(batch) if labeled_only else None
            yield [MicroBatch(batch["text"], batch["meta"]["tokens"], batch["loss_weight"], labeled)]


def iterate_preloaded_steps(workload: Workload, model: nn.Module) -> Iterator[list[MicroBatch]]:
    with closing(iterate_steps(workload, model)) as steps:
        preloaded = list(islice(steps, workload.sizes.warmup_steps + workload.sizes.timed_steps))
    with disable_cudnn_attention():
        yield from preloaded


# The pipelines by model, as (lit_seq's, the baselines). Llama is causal.
PIPELINES = {
    "BERT": (
        {
            "Buckets": iterate_steps,
            "Buckets, cuDNN attention on": partial(iterate_steps, force_cudnn=True),
            "Packing": partial(iterate_steps, attention="auto"),
            "varlen Packing": partial(iterate_steps, attention="varlen"),
            "varlen Packing, logits at labels": partial(iterate_steps, attention="varlen", labeled_only=True),
        },
        {
            "datasets, shuffled": partial(iterate_mlm_steps, group_by_length=False),
            "datasets, grouped by length": partial(iterate_mlm_steps, group_by_length=True),
            "datasets, grouped by length, logits at labels": partial(
                iterate_mlm_steps, group_by_length=True, labeled_only=True
            ),
        },
    ),
    "Llama": (
        {"varlen Packing": partial(iterate_steps, attention="varlen", transform=A.CausalLM)},
        {
            "TRL packing": partial(iterate_trl_steps, cudnn=True),
            "TRL packing, cuDNN attention off": partial(iterate_trl_steps, cudnn=False),
        },
    ),
}
TRANSFORMS = {
    "MaskTokens": [A.MaskTokens()],
    "MaskTokens, packed": [A.MaskTokens()],
    "MaskWords, one token per word": [A.MaskWords()],
    "MaskSpans": [A.MaskSpans()],
    "RandomizeTokens and MaskTokens": [A.RandomizeTokens(), A.MaskTokens()],
    "CorruptSpans": [A.CorruptSpans()],
    "InfillSpans": [A.InfillSpans()],
    "CausalLM": [A.CausalLM()],
}


def describe_setup(workload: Workload) -> str:
    device = torch.cuda.get_device_name() if workload.device.type == "cuda" else "CPU at toy size"
    corpus = "the novels" if workload.corpora_dir else "generated ids with the novels' length distribution"
    return (
        f"{device}, torch {torch.__version__}, transformers {version('transformers')}; {corpus}: "
        f"{len(workload.rows.values):,} tokens in {len(workload.rows):,} rows"
    )


def measure_pipeline(workload: Workload, pipeline: Callable, causal: bool, speeds: list[float]) -> str:
    """Describe one training run, and append its tokens per second to ``speeds``."""
    speed, tokens_per_step, peak_bytes = workload.measure_training(pipeline, causal)
    speeds.append(speed)
    memory = f", peak {peak_bytes / 2**30:.1f} GiB" if peak_bytes else ""
    return f"{speed:,.0f} real tokens/s, {tokens_per_step:,.0f} per step{memory}"


def format_speedup(speeds: list[float], baseline_speeds: list[float]) -> str:
    return f"{max(speeds) / max(baseline_speeds):.2f}×" if speeds and baseline_speeds else "not run"


def compare_with_preloaded(workload: Workload) -> str:
    """Alternate the two pipelines over the same batches, and compare the faster of two runs of each."""
    pipelines = [iterate_steps, iterate_preloaded_steps] * 2
    speeds = [workload.measure_training(pipeline, causal=False).tokens_per_second for pipeline in pipelines]
    return f"{max(speeds[::2]) / max(speeds[1::2]):.1%}"


def start_batches(workload: Workload, name: str) -> tuple[Iterator[dict], int]:
    """Return a warmed-up iterator under ``TRANSFORMS[name]``, and how many batches to measure."""
    length, max_tokens = workload.sizes.max_length, workload.sizes.max_tokens // 2
    batching = Packing(length, max_tokens) if name.endswith("packed") else Buckets(max_tokens)
    data = workload.create_datamodule(batching, *TRANSFORMS[name])
    batches = data.iterate_batches("train", device=workload.device)
    batch_count = 64 if workload.device.type == "cuda" else 2  # whole chunks of the prefetch thread
    time_batches(batches, batch_count // 2)
    workload.get_synchronized_time()
    return batches, batch_count


def time_batches(batches: Iterator[dict], batch_count: int) -> float:
    """Return the mean time that a training loop spends in ``next(batches)``."""
    seconds = 0.0
    for _ in range(batch_count):
        start_time = time.perf_counter()
        next(batches)
        seconds += time.perf_counter() - start_time
        time.sleep(SIMULATED_STEP_SECONDS)
    return seconds / batch_count


def measure_host_time(workload: Workload, name: str) -> str:
    batches, batch_count = start_batches(workload, name)
    with closing(batches):
        return f"{min(time_batches(batches, batch_count) for _ in range(2)) * 1e6:,.0f} µs"


def count_device_operations(workload: Workload, name: str) -> str:
    """Count the profiler's events per batch. A CUDA graph is one launch of many device operations."""
    activity = ProfilerActivity.CUDA if workload.device.type == "cuda" else ProfilerActivity.CPU
    batches, batch_count = start_batches(workload, name)
    with closing(batches), profile(activities=[activity]) as profiler:
        time_batches(batches, batch_count // 2)
        workload.get_synchronized_time()
    events = [(event.name, event.device_type.name == "CUDA") for event in profiler.events()]
    copies = sum(on_device and "HtoD" in name for name, on_device in events)
    operations = sum(on_device for _, on_device in events) - copies
    launches = sum(not on_device and "Launch" in name for name, on_device in events)
    counts = {"host-to-device copies": copies, "other device operations": operations, "launches": launches}
    return ", ".join(f"{count / (batch_count // 2):.1f} {label}" for label, count in counts.items())


def iterate_measurements(workload: Workload) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "Setup", partial(describe_setup, workload)
    for model, groups in PIPELINES.items():
        speeds = [], []
        for pipelines, group_speeds in zip(groups, speeds, strict=True):
            for name, pipeline in pipelines.items():
                measure = partial(measure_pipeline, workload, pipeline, model == "Llama", group_speeds)
                yield f"{model}, {name}", measure
        yield f"{model}, fastest lit_seq over fastest baseline", partial(format_speedup, *speeds)
    yield "BERT, Buckets over batches already on the device", partial(compare_with_preloaded, workload)
    for name in TRANSFORMS:
        yield f"Host time per batch, {name}", partial(measure_host_time, workload, name)
    for name in TRANSFORMS:  # last, because launches stay slower once the profiler has run
        yield f"Operations per batch, {name}", partial(count_device_operations, workload, name)


def run_suite(corpora_dir: Path | None, device: str | None = None) -> Iterator[Metric]:
    """Yield each row once it is measured.

    Raises:
        RuntimeError: Some rows failed. It is raised after the last row.
    """
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    failed_rows = []
    with tempfile.TemporaryDirectory() as temp_dir:
        sizes = Sizes() if target.type == "cuda" else TOY_SIZES
        for name, measure in iterate_measurements(Workload(sizes, target, corpora_dir, Path(temp_dir))):
            try:
                value = measure()
            except Exception as error:
                package = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0]
                if package in OPTIONAL_PACKAGES:
                    value = f"not run: {package} is not installed"
                else:
                    traceback.print_exc()
                    value = f"failed: {type(error).__name__}"
                    failed_rows.append(name)  # not the exception, whose frames hold device memory
            yield Metric(name, value)
    if failed_rows:
        raise RuntimeError(f"These rows failed: {failed_rows}.")
