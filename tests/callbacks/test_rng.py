import io
import random

import numpy as np
import pytest
import torch

from lit_seq.callbacks import get_rng_state, set_rng_state, set_seed


def sample_generators():
    return random.gauss(), np.random.randn(), torch.randn(1).item()  # noqa: NPY002


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_seed_determines_all_three_generators(device):
    set_seed(5, device)
    first = sample_generators()
    set_seed(np.int64(5))
    assert sample_generators() == first
    set_seed(6, device)
    assert all(a != b for a, b in zip(sample_generators(), first, strict=True))


@pytest.mark.parametrize(
    ("seed", "error"),
    [(-1, ValueError), (2**32, ValueError), (1.0, TypeError), ("1", TypeError), (True, TypeError)],
)
def test_invalid_seed_raises_and_keeps_state(seed, error):
    state = get_rng_state()
    expected = sample_generators()
    set_rng_state(state)
    with pytest.raises(error, match=f"`seed` must be .* got {seed!r}"):
        set_seed(seed)
    assert sample_generators() == expected


def test_state_is_restored_after_weights_only_load():
    sample_generators()  # leaves a cached normal sample in Python's and NumPy's state
    torch.save(get_rng_state(), file := io.BytesIO())
    expected = sample_generators(), sample_generators()
    set_rng_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (sample_generators(), sample_generators()) == expected


def test_state_with_unavailable_device_restores_other_generators():
    state = get_rng_state() | {"xpu": torch.zeros(16, dtype=torch.uint8)}
    state.pop("cuda", None)
    expected = sample_generators()
    set_rng_state(state)
    assert sample_generators() == expected


@pytest.mark.cuda
def test_accelerator_is_seeded_and_restored():
    set_seed(1, torch.device("cuda"))
    state = get_rng_state()
    first = torch.rand(4, device="cuda")
    set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first)
    set_seed(1)
    assert torch.equal(torch.rand(4, device="cuda"), first)
