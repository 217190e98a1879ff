"""Apply the transforms to a batch, and count the targets that they will produce for the loss weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_seq.augment.base import SPLITS, Objective, Transform
from lit_seq.augment.batch_io import TextOutput, add_dummy_label, read_layout, read_tokens, write_output
from lit_seq.augment.composition import BoundTransform, Transforms, bind_transforms
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.augment.frame_masking import FrameMasking
from lit_seq.augment.random_context import Context
from lit_seq.augment.token_batch import Tokens
from lit_seq.augment.validation import check_label_leakage, check_result, check_transforms
from lit_seq.batch import Batch, FieldSpec, TokenCounts
from lit_seq.core.types import IGNORE, Split
from lit_seq.vocab import Vocabulary


class TransformPipeline:
    """A validated sequence of transforms, bound to the fields of a dataset.

    The result for a segment depends only on its tokens, its key and the optimizer step.

    Args:
        transforms: A list or a name-to-transform mapping, applied in order. None entries are skipped.
        fields: Every field of a batch.
        vocabs: The vocabulary of each text field that has one.
        packed: Whether a row contains several segments.

    Raises:
        TypeError: If an entry of ``transforms`` is not a transform.
        ValueError: If a transform does not support its field, or conflicts with another transform.
    """

    def __init__(
        self,
        transforms: Transforms,
        fields: Mapping[str, FieldSpec],
        vocabs: Mapping[str, Vocabulary],
        *,
        packed: bool = False,
    ) -> None:
        names = tuple(name for name, spec in fields.items() if spec.role == "text")
        self._frame_fields = {
            name: spec for name, spec in fields.items() if spec.role == "input" and spec.has_length
        }
        all_bindings = bind_transforms(transforms, names, tuple(self._frame_fields))
        bindings: list[BoundTransform[Transform]] = [
            bound for bound in all_bindings if isinstance(bound.transform, Transform)
        ]
        self._frame_maskings: list[BoundTransform[FrameMasking]] = [
            bound for bound in all_bindings if isinstance(bound.transform, FrameMasking)
        ]
        packed = packed and not self._frame_fields  # a text beside frames has a row for each segment
        infos = {name: TextFieldInfo.from_specs(name, fields, vocabs.get(name), packed) for name in names}
        self.fields = infos
        self._tables = {bound.stream: bound.transform.prepare(infos[bound.field]) for bound in bindings}
        self._device_tables: dict[tuple[str, torch.device], dict[str, Tensor]] = {}
        self._transforms = {split: [bound for bound in bindings if split in bound.splits] for split in SPLITS}
        for split_transforms in self._transforms.values():
            check_transforms(split_transforms, self.fields)
        predicts = {bound.transform.predicts for bound in bindings if isinstance(bound.transform, Objective)}
        self.causal: bool | None = "next" in predicts if predicts else None
        """True with a causal objective, False with a bidirectional one, and None without an objective."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_device_tables": {}}  # A spawned process uses another device.

    def __call__(self, batch: Batch) -> Batch:
        """Return the transformed ``batch``, without modifying it or synchronizing with its device.

        Raises:
            TypeError: If a transform makes a change that it does not declare.
            ValueError: If ``batch`` is already transformed, or a character field would leak masked tokens.
        """
        if not self._transforms[batch["meta"]["split"]]:
            return self._mask_frames(batch)
        texts = self.transform_texts(batch)
        return self.write_outputs(batch, {name: TextOutput.from_tokens(texts[name]) for name in texts})

    def write_outputs(self, batch: Batch, outputs: Mapping[str, TextOutput]) -> Batch:
        """Return a shallow copy of ``batch`` with the ``outputs`` of its text fields, and masked frames."""
        meta = batch["meta"]
        labeled = [name for name, output in outputs.items() if output.targets is not None]
        batch = {**batch, "meta": dict(meta)}
        for name, output in outputs.items():
            write_output(batch, self.fields[name], output)
        if meta["split"] == "train" and (meta["targets"] == 0 or len(labeled) > 1):
            for name in labeled:
                add_dummy_label(batch, self.fields[name], outputs[name].has_decoder_labels, bool(self.causal))
        return self._mask_frames(batch)

    def get_transforms(self, split: Split) -> list[BoundTransform[Transform]]:
        """Return the text transforms that apply in ``split``, in order."""
        return self._transforms[split]

    def has_objective(self, split: Split) -> bool:
        """Return whether any objective applies in ``split``."""
        return any(isinstance(bound.transform, Objective) for bound in self._transforms[split])

    def count_targets(
        self, split: Split, counts: dict[str, TokenCounts], key: Tensor, step: Tensor
    ) -> Tensor | None:
        """Count the targets of each segment without loading its tokens.

        Args:
            split: The split of the segments.
            counts: The token counts of each text field.
            key: int64 [S], the random key of each segment.
            step: int64 [S], the optimizer step of each segment.

        Returns:
            int64 [S], or None if the token ids matter, which requires `count_targets_by_replay`.
        """
        total, transforms = torch.zeros_like(key), self._transforms[split]
        for index, bound in enumerate(transforms):
            if not isinstance(bound.transform, Objective):
                continue
            field = self.fields[bound.field]
            target = bound.transform.get_target_field(field)
            if any(
                other.field == target and other.transform.changes == "length" and other.can_overlap(bound)
                for other in transforms[:index]
            ):
                return None
            context = Context(field, self._tables[bound.stream], {}, key, step, bound.stream)
            if (target_counts := bound.transform.count_targets(counts[target], context)) is None:
                return None
            active = bound.select_segments(key)
            total += target_counts if active is None else target_counts * active
        return total

    def count_targets_by_replay(self, batch: Batch) -> int:
        """Transform ``batch``, which is on the CPU, and return its number of targets."""
        field_labels = (tokens.targets for tokens in self.transform_texts(batch).values())
        return sum(int((labels != IGNORE).sum()) for labels in field_labels if labels is not None)

    def get_label_field(self, split: Split, name: str) -> str:
        """Return the text field whose ids are the labels of field ``name`` in ``split``."""
        for bound in self._transforms[split]:
            if bound.field == name and isinstance(bound.transform, Objective):
                return bound.transform.get_target_field(self.fields[name])
        return name

    def transform_texts(self, batch: Batch, first_rows: Tensor | None = None) -> dict[str, Tokens]:
        """Transform ``batch``, and return the `Tokens` of each text field, which include the original ids.

        If ``batch`` is a stack of several batches, ``first_rows`` is its `Context.first_rows`.
        """
        meta, keys = batch["meta"], batch["meta"]["key"]
        texts = {name: read_tokens(batch, field) for name, field in self.fields.items()}
        for bound in self._transforms[meta["split"]]:
            field, tables = self.fields[bound.field], self._get_device_tables(bound.stream, keys.device)
            check_label_leakage(bound, field, batch)
            context = Context(
                field, tables, texts, keys, meta["step"], bound.stream, batch.get("index"), first_rows
            )
            before, active = texts[bound.field], bound.select_segments(keys)
            if active is not before.active:
                before = before._replace(active=active)
            texts[bound.field] = bound.transform.apply(before, context)
            check_result(bound, before, texts[bound.field])
        return texts

    def _mask_frames(self, batch: Batch) -> Batch:
        for bound in self._frame_maskings:
            if batch["meta"]["split"] in bound.splits:
                name, keys = bound.field, batch["meta"]["key"]
                if not isinstance(entry := batch[name], dict) or "input_features" not in entry:
                    raise TypeError(
                        f"`{bound.name}.field` must have `input_features`, got {name!r}. Use Frames."
                    )
                segments = read_layout(batch, name, self._frame_fields[name].pad_left)
                frames = bound.transform.mask_frames(
                    entry["input_features"], segments, keys, bound.stream, bound.select_segments(keys)
                )
                batch = {**batch, name: {**entry, "input_features": frames}}
        return batch

    def _get_device_tables(self, stream: str, device: torch.device) -> dict[str, Tensor]:
        if not (tables := self._tables[stream]):
            return tables
        if (stream, device) not in self._device_tables:
            # Only a copy to CUDA is safe to use without synchronization.
            copies = {name: tables[name].to(device, non_blocking=device.type == "cuda") for name in tables}
            self._device_tables[stream, device] = copies
        return self._device_tables[stream, device]
