"""Reject combinations of transforms and fields that would produce incorrect labels."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from lit_seq.augment.base import Objective, Transform
from lit_seq.augment.composition import BoundTransform
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.token_batch import Tokens
from lit_seq.batch import Batch


def check_transforms(
    transforms: Sequence[BoundTransform[Transform]], fields: Mapping[str, TextFieldInfo]
) -> None:
    """Raise `ValueError` if the ``transforms`` of one split conflict with each other or with ``fields``."""
    for bound in transforms:
        tags = [name for name, spec in fields[bound.field].aligned_fields.items() if spec.role == "target"]
        if bound.transform.changes == "length" and tags:
            raise ValueError(
                f"{bound.name} adds or removes tokens of field {bound.field!r}, which would misalign the tags"
                f" in {tags[0]!r}. Use a transform that preserves lengths, such as WordDropout."
            )
    for first, second in combinations(transforms, 2):
        if first.field == second.field and (conflict := _describe_conflict(first, second)):
            raise ValueError(f"{second.name} cannot follow {first.name} on {first.field!r}: {conflict}.")


def check_label_leakage(bound: BoundTransform[Transform], field: TextFieldInfo, batch: Batch) -> None:
    """Raise `ValueError` if ``bound`` masks tokens of ``field`` whose characters are in ``batch``.

    A character field is recognized by its tensor, integers [R, W, characters], so this needs a batch.
    """
    objective = bound.transform
    if not field.aligned_fields or not isinstance(objective, Objective):
        return
    if objective.predicts in ("token", "replaced") or objective.changes == "length":
        for name in field.aligned_fields:
            if name in batch and batch[name].ndim == 3 and not batch[name].is_floating_point():
                raise ValueError(
                    f"{bound.name} masks tokens of field {field.name!r}, but the characters in {name!r}"
                    f" would leak them to the model. Remove the field {name!r}."
                )


def check_result(bound: BoundTransform[Transform], before: Tokens, after: Tokens) -> None:
    """Raise `TypeError` if ``after`` differs from ``before`` in a way that ``bound`` does not declare.

    An undeclared change would make ``loss_weight`` incorrect without any error.
    """
    if not isinstance(after, Tokens):
        raise TypeError(f"`{bound.name}.apply` must return Tokens, got {type(after).__name__}.")
    changes, has_moved = bound.transform.changes, after.source_index is not before.source_index
    has_new_labels = after.targets is not before.targets and (before.labels is None or not has_moved)
    if has_new_labels and not isinstance(bound.transform, Objective):
        raise TypeError(f"{bound.name} sets labels, so it must subclass Objective.")
    if after.segments is not before.segments and changes != "length":
        raise TypeError(f"`{bound.name}.changes` must be 'length' to change lengths, got {changes!r}.")
    if has_moved and changes == "ids":
        raise TypeError(f"`{bound.name}.changes` must be 'order' to move tokens, got {changes!r}.")


def _describe_conflict(first: BoundTransform[Transform], second: BoundTransform[Transform]) -> str | None:
    earlier, later = first.transform, second.transform
    if isinstance(earlier, Objective) and isinstance(later, Objective):
        if earlier.predicts != later.predicts:
            return "their label types differ, and a field has one `labels` tensor. Remove one of them"
        if first.can_overlap(second):
            return "a segment can have only one objective. Remove one, or choose between them with OneOf"
    elif not first.can_overlap(second):
        return None
    elif isinstance(earlier, Objective):
        if earlier.predicts == "replaced" or (earlier.predicts != "sequence" and later.changes != "ids"):
            return f"the labels would no longer match the tokens. Put {second.name} first"
    elif isinstance(later, Objective) and later.changes == "length" and earlier.changes != "ids":
        return f"the labels would contain the corrupted text. Put {second.name} first"
    return None
