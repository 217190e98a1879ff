"""A setting that a release did not have counts as a change when a resumed run enables it."""

from pathlib import Path

import pytest
from resume.runs import create_datamodule

from lit_seq import Buckets, Text
from lit_seq.checkpoint import load_checkpoint

VERSION_1 = Path(__file__).parents[1] / "resume" / "version-1.ckpt"


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"batching": Buckets(48, equal_rows=True)}, "batching.equal_rows"),
        ({"batching": Buckets(48, unique_by="text")}, "batching.unique_by"),
        ({"loss_unit": "example"}, "batching.loss_unit"),
        ({"fields": {"text": Text(template="{text} a")}}, "fields.text.template"),
    ],
)
def test_new_setting_is_reported_as_a_change(tmp_path, options, path):
    state = load_checkpoint(VERSION_1)["lit_seq"]
    create_datamodule(tmp_path).load_state_dict(state)
    with pytest.raises(ValueError, match=path):
        create_datamodule(tmp_path, **options).load_state_dict(state)
