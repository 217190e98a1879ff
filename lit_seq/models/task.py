"""Infer a model's task from the fields and objectives of a DataModule."""

from dataclasses import dataclass
from typing import Literal, NoReturn

from lit_seq.augment import Objective, SeqToSeq
from lit_seq.augment.composition import bind_transforms
from lit_seq.datamodule import SequenceDataModule
from lit_seq.fields.passthrough import Passthrough

type TaskKind = Literal["token", "next", "replaced", "sequence", "tags", "label"]
type _Tasks = dict[tuple[TaskKind, str, str], str]
"""A description of each distinct task, by its task kind, input field and target field."""


@dataclass(frozen=True)
class Task:
    """One input field and one prediction target. Checkpoints store the attribute names.

    Attributes:
        kind: The `Objective.predicts` of an objective, or ``"tags"`` or ``"label"`` for a target field.
        text: The name of the input field.
        target: The name of the field whose ids are predicted.
        inputs: The vocabulary size of ``text``.
        outputs: The number of output classes.
    """

    kind: TaskKind
    text: str
    target: str
    inputs: int
    outputs: int


def find_tasks(data: SequenceDataModule) -> _Tasks:
    """Return a task for each objective and each target field of ``data``, or none if it has no text field."""
    encoders = data.pipeline.encoders
    text_fields = tuple(name for name, encoder in encoders.items() if encoder.role == "text")
    tasks = _find_objectives(data, text_fields)
    for name, encoder in encoders.items():
        if encoder.role == "target" and text_fields:
            kind: TaskKind = "tags" if encoder.follows else "label"
            tasks[kind, encoder.follows or text_fields[0], name] = f"the target field {name!r}"
    return tasks


def infer_task(data: SequenceDataModule) -> Task:
    """Return the reference model's task for ``data``. This fits its fields, and so builds its training split.

    Raises:
        ValueError: The fields and objectives do not define exactly one supported task.
    """
    _check_unfitted_fields(data)
    encoders = {
        name: encoder
        for name, encoder in data.pipeline.encoders.items()
        if not isinstance(encoder.field, Passthrough)
    }
    text_fields = tuple(name for name, encoder in encoders.items() if encoder.role == "text")
    target_fields = [name for name, encoder in encoders.items() if encoder.role == "target"]
    if not text_fields:
        _raise_unsupported(f"requires a text field, got {list(encoders)}", "Add one")
    for name in target_fields:
        if not _has_one_class_per_target(data, name):
            _raise_unsupported(f"requires one class per target, got numbers in {name!r}", "Change the field")
    _check_task_count(_find_objectives(data, text_fields), target_fields)
    ((kind, text, target),) = find_tasks(data)
    if unused := [name for name in encoders if name not in (text, target)]:
        _raise_unsupported(f"would read {text!r} and ignore {unused}", "Use augment=seq2seq, or remove them")
    num_classes = 2 if kind == "replaced" else len(data.vocab(target))
    return Task(kind, text, target, len(data.vocab(text)), num_classes)


def _check_unfitted_fields(data: SequenceDataModule) -> None:
    """Count the tasks before the slow build, if the ``target`` settings leave only one possible input."""
    target_fields = [name for name, field in data.fields.items() if field.is_target]
    input_fields = tuple(
        name
        for name, field in data.fields.items()
        if name not in target_fields and not isinstance(field, Passthrough)
    )
    if len(input_fields) == 1:
        _check_task_count(_find_objectives(data, input_fields), target_fields)


def _has_one_class_per_target(data: SequenceDataModule, name: str) -> bool:
    encoder, stores = data.pipeline.encoders[name], data.pipeline.get_stores("train").values()
    # A column of class scores is detected from the data, so only its stored shape reveals it.
    has_scores = any(store.columns[name].values.ndim > 1 for store in stores)
    return encoder.is_categorical and not encoder.is_multi_label and not has_scores


def _find_objectives(data: SequenceDataModule, text_fields: tuple[str, ...]) -> _Tasks:
    objectives: _Tasks = {}
    for bound in bind_transforms(data.augment, text_fields):
        transform, target = bound.transform, bound.field
        if isinstance(transform, SeqToSeq):
            target = transform.target or next((name for name in text_fields if name != bound.field), target)
        if isinstance(transform, Objective):
            description = f"{type(transform).__name__} on {bound.field!r}"
            objectives[transform.predicts, bound.field, target] = description
    return objectives


def _check_task_count(objectives: _Tasks, target_fields: list[str]) -> None:
    tasks = [*objectives.values(), *(f"the target field {name!r}" for name in target_fields)]
    if not tasks:
        _raise_unsupported("has no training target", "Select an objective, such as augment=mask")
    if len(tasks) > 1:
        remedy = "Keep one ('augment=[]' removes every objective)"
        _raise_unsupported(f"supports one task, got {' and '.join(tasks)}", remedy)


def _raise_unsupported(reason: str, remedy: str) -> NoReturn:
    raise ValueError(f"The reference model {reason}. {remedy}, or set `model` to your own LightningModule.")
