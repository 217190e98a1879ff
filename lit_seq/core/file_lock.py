"""Advisory file locks that are optional: an unsupported or stale lock never fails or blocks the caller.

``filelock`` is unsuitable. It raises for ENOLCK and EOPNOTSUPP, and for ENOSYS it falls back to a marker
file, which a process that is killed on another host never removes.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

type LockResult = Literal["acquired", "contended", "unavailable"]

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 5.0
_HEARTBEAT_TIMEOUT_SECONDS = 120.0  # NFS clients cache modification times for up to 60 seconds


def try_lock_file(file: BinaryIO, *, shared: bool = False) -> LockResult:
    """Lock ``file`` until it is closed, without blocking. NFS requires write access unless ``shared``."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return "contended" if error.errno in (errno.EAGAIN, errno.EACCES) else "unavailable"
    return "acquired"


@contextmanager
def try_lock(path: Path) -> Iterator[LockResult]:
    """Create the lock file ``path``, and hold its lock during the block if that needs no waiting."""
    with ExitStack() as stack:
        result: LockResult = "unavailable"
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            file = stack.enter_context(os.fdopen(descriptor, "r+b"))
            if (result := try_lock_file(file)) == "acquired":
                stack.callback(_unlock_file, file)
        yield result


@contextmanager
def wait_for_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Run the block after other holders of the lock file ``path`` finish, to avoid duplicate work.

    Without ``wait``, the block runs at once, and receives False if another process has the lock.

    The block must be correct without mutual exclusion. It runs without the lock if locks are unavailable, or
    if the holder's heartbeat stops, as when a file server keeps the lock of a host that has crashed.
    """
    last_heartbeat, deadline = None, time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    while True:
        with try_lock(path) as result:
            if result != "contended" or time.monotonic() > deadline:
                with _send_heartbeats(path):
                    yield True
                return
        if not wait:
            yield False
            return
        time.sleep(_POLL_SECONDS)
        # Only a change is evaluated, because the clocks of two hosts may differ.
        with suppress(OSError):
            if (heartbeat := path.stat().st_mtime_ns) != last_heartbeat:
                last_heartbeat, deadline = heartbeat, time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS


def _unlock_file(file: BinaryIO) -> None:
    with suppress(OSError):  # closing is not sufficient if a forked child shares the descriptor
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _send_heartbeats(path: Path) -> Iterator[None]:
    stop_event = threading.Event()

    def touch_until_stopped() -> None:
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=touch_until_stopped, name="lit_seq-lock-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
