import os
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_seq.store import DamagedError, load_object, save_object


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_object_round_trips_and_is_replaced_only_with_overwrite():
    save_object({"a": 1}, "file")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_object({"a": 2}, "file")
    assert load_object("file") == {"a": 1}
    save_object([torch.ones(2)], "file", overwrite=True)
    torch.testing.assert_close(load_object("file"), [torch.ones(2)])
    with pytest.raises(FileNotFoundError):
        load_object("absent")


@pytest.mark.parametrize("value", [np.ones(2), CreatesDirectoryWhenUnpickled()])
def test_unloadable_value_raises_and_keeps_existing_file(tmp_path, value):
    save_object(1, "file")
    with pytest.raises(TypeError, match="only tensors and plain containers"):
        save_object(value, "file", overwrite=True)
    assert load_object("file") == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_unsafe_or_corrupt_file_raises_without_executing_code():
    torch.save(CreatesDirectoryWhenUnpickled(), "code")
    Path("truncated").write_bytes(Path("code").read_bytes()[:100])
    Path("empty").touch()
    for name in ("code", "truncated", "empty"):
        with pytest.raises(DamagedError, match=f"{name} is corrupt or contains unsupported"):
            load_object(name)
    assert not Path("ran").exists()
