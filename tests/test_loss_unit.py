"""`loss_unit` selects what ``loss_weight`` counts."""

import pytest
from support import create_datamodule, load_steps

from lit_seq import Buckets, Packing
from lit_seq.augment import CausalLM

LENGTHS = [2, 3, 3, 4, 9, 9, 10, 2, 5, 12, 7, 2, 2]


@pytest.mark.parametrize("batching", [Buckets(24), Packing(12, 24)])
@pytest.mark.parametrize(
    ("loss_unit", "key"), [(None, "targets"), ("token", "targets"), ("example", "examples")]
)
def test_loss_weight_is_the_fraction_of_the_step(batching, loss_unit, key):
    data = create_datamodule(LENGTHS, batching, augment=[CausalLM()], loss_unit=loss_unit)
    for step in load_steps(data, ranks=2, accumulation=2):
        counts = [batch["meta"][key] for batch in step]
        expected = [4 * count / sum(counts) for count in counts]
        assert [batch["loss_weight"].item() for batch in step] == pytest.approx(expected)


def test_batch_without_targets_has_no_weight():
    data = create_datamodule([1, 1, 4], Buckets(4), augment=[CausalLM()], loss_unit="example")
    (step,) = load_steps(data, accumulation=3)
    assert {batch["meta"]["targets"]: batch["loss_weight"].item() for batch in step} == {0: 0, 3: 3}


def test_unknown_loss_unit_raises():
    with pytest.raises(ValueError, match="`loss_unit` must be"):
        create_datamodule(LENGTHS, loss_unit="row")
