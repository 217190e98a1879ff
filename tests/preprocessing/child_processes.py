"""The entry points of the child processes in the failure tests. Each reports through a pipe."""

import os
import time

import numpy as np

from lit_seq.build import Builder
from lit_seq.fields import Text
from lit_seq.preprocessing.tasks import EncodeTask
from lit_seq.sources import PlainText


def build_store(corpus, cache):
    return Builder({"text": Text()}, cache).fit([PlainText(corpus)])[1][0]


def build_after_barrier(pipe, corpus, cache, barrier):
    reads, encode_source = [], EncodeTask._encode

    def encode_slowly(*arguments):
        reads.append(1)
        time.sleep(0.3)  # so that the other processes reach the lock
        return encode_source(*arguments)

    EncodeTask._encode = encode_slowly
    barrier.wait()
    try:
        pipe.send((build_store(corpus, cache).key, len(reads)))
    except ValueError as error:
        pipe.send(str(error))


def notify_and_build(pipe, corpus, cache, when_writing):
    if when_writing:  # to a shard's temporary file
        os.fsync = lambda _: (pipe.send(None), time.sleep(0.002))
    else:
        pipe.send(None)
    build_store(corpus, cache)
    time.sleep(60)


def build_without_write_access(pipe, directory):
    build_store(
        directory / "built.txt", directory / "first"
    )  # imports every module before it drops privileges
    if os.getuid() == 0:  # root ignores permissions
        os.setuid(65534)
    store = build_store(directory / "built.txt", directory / "cache")
    derived = store.get_derived_arrays("index", lambda: {"order": np.arange(2)})["order"]
    try:
        build_store(directory / "new.txt", directory / "cache")
    except PermissionError as error:
        pipe.send((store.columns["text"].values.tolist(), derived.tolist(), (error.errno, str(error))))
