import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_type_hints

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf, ValidationError

from lit_seq import Text
from lit_seq.augment import Transform
from lit_seq.core.types import Overflow


@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomTransform(Transform):
    mode: Literal["first", "last"] = "first"
    token_ids: int | Sequence[int] = 0

    def apply(self, tokens, context):
        return tokens


@pytest.mark.parametrize(
    ("cls", "name", "expected"),
    [
        (Text, "overflow", Overflow | None),
        (CustomTransform, "mode", Literal["first", "last"]),
        (CustomTransform, "token_ids", int | Sequence[int]),
    ],
)
def test_introspection_reports_declared_type(cls, name, expected):
    assert get_type_hints(cls)[name] == expected
    assert inspect.signature(cls).parameters[name].annotation == expected
    assert {field.name: field.type for field in dataclasses.fields(cls)}[name] == expected


@pytest.mark.parametrize("container", [list, dict])
def test_instantiate_without_convert_restores_fields_and_transforms(container):
    Path("train.txt").write_text("a b c\n")
    custom = {"_target_": CustomTransform, "mode": "last", "token_ids": [1, 2], "p": 1}
    transforms = {"custom": custom, "chain": {"_target_": "lit_seq.augment.Chain", "transforms": [custom]}}
    data = instantiate(
        {
            "_target_": "lit_seq.SequenceDataModule",
            "train": "train.txt",
            "fields": {"text": {"_target_": "lit_seq.Text", "max_length": 2, "overflow": "truncate"}},
            "augment": transforms if container is dict else list(transforms.values()),
        }
    )
    transform, chain = data.augment.values() if container is dict else data.augment
    assert transform == chain.transforms[0] == CustomTransform(mode="last", token_ids=[1, 2])
    assert (type(transform.token_ids), type(transform.p)) == (list, float)
    assert next(iter(data.loader("train")))["text"]["input_ids"].shape == (1, 2)


def test_omegaconf_still_validates_other_dataclasses():
    schema = dataclasses.make_dataclass("Schema", [("sizes", list[int])])
    with pytest.raises(ValidationError, match="could not be converted to Integer"):
        OmegaConf.structured(schema(["text"]))
