"""Run a function on gloo ranks, in processes forked from a server that has done the slow imports once."""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
from resume import warm_start

# Ranks import the test that launched them, by the name that pytest gave it.
sys.path.append(str(Path(__file__).parents[2]))

# A process has one fork server, with the preload that was set last. So no other test may set one.
FORK_CONTEXT = multiprocessing.get_context("forkserver")
# Lightning imports s3fs lazily. The server skips it where it is missing, as in a GPU image.
FORK_CONTEXT.set_forkserver_preload(["s3fs", warm_start.__name__])


@dataclass
class RankResult:
    """How one rank ended: with a return value, with a traceback, or by SIGKILL."""

    value: object = None
    error: str | None = None
    killed: bool = False


def run_on_ranks(world_size, function, *arguments, nodes=1, timeout=120):
    """Call `function` in `world_size` new processes. If one is killed, kill the others, as SLURM does."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        processes = [
            FORK_CONTEXT.Process(
                target=_run_rank, args=(directory, rank, world_size, nodes, function, arguments)
            )
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while running := [process for process in processes if process.exitcode is None]:
                if any(process.exitcode == -signal.SIGKILL for process in processes):
                    break
                if not wait([process.sentinel for process in running], deadline - time.monotonic()):
                    raise TimeoutError(f"{len(running)} of {world_size} ranks timed out")
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [
            RankResult(killed=True)
            if process.exitcode == -signal.SIGKILL
            else RankResult(**torch.load(directory / f"{rank}.pt", weights_only=False))
            for rank, process in enumerate(processes)
        ]


def values_of(world_size, function, *arguments, **options):
    """Return the result of `function` on each rank, and assert that no rank failed."""
    results = run_on_ranks(world_size, function, *arguments, **options)
    errors = [result.error for result in results if result.error]
    assert not errors, errors[0]
    assert not any(result.killed for result in results)
    return [result.value for result in results]


def run_forked_module(name, arguments, environment, timeout=120):
    """Run `python -m name` in a new process group, without its imports. Return the status and the output."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = FORK_CONTEXT.Process(
            target=_run_module, args=(name, arguments, dict(os.environ) | environment, output.name)
        )
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        return process.exitcode, output.read()


def _run_module(name, arguments, environment, output_path):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(output_path, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__")


def _run_rank(directory, rank, world_size, nodes, function, arguments):
    torch.set_num_threads(1)
    os.environ.pop("PL_GLOBAL_SEED", None)
    if world_size > 1:
        node, local_rank = divmod(rank, world_size // nodes)
        os.environ.update(LOCAL_RANK=str(local_rank), NODE_RANK=str(node), GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group(
            "gloo", f"file://{directory}/rendezvous", timedelta(seconds=90), world_size=world_size, rank=rank
        )
    try:
        result = {"value": function(*arguments)}
    except Exception:
        result = {"error": traceback.format_exc(-6)}
    torch.save(result, directory / f"{rank}.pt")
