"""Apply a checkpoint's data state to a pipeline, and decide how the run continues."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import starmap
from typing import Any

from lit_seq.batching import Buckets, Mixture
from lit_seq.batching.phases import PhaseSettings, StartedPhase, parse_batching
from lit_seq.checkpoint import DataState, ResumeChanges, check_compatibility, find_differences
from lit_seq.data_pipeline import DataPipeline
from lit_seq.fields import FieldEncoders
from lit_seq.preprocessing.prepared_sources import restore_source
from lit_seq.sources import Source
from lit_seq.sources.file_order import (
    InputRange,
    SavedRange,
    find_input_ranges,
    get_input_names,
    get_original_source,
    reorder_inputs,
)

_logger = logging.getLogger("lit_seq")


def restore_pipeline(
    pipeline: DataPipeline,
    state: DataState,
    seed: int,
    allowed_changes: Collection[str],
    *,
    resume: bool,
    has_explicit_fields: bool,
    position: Mapping[str, Any] | None = None,
) -> tuple[DataPipeline, ResumeChanges]:
    """Return ``pipeline`` with the encoders of ``state``, and what differs from ``state``.

    Args:
        pipeline: The DataModule's pipeline.
        state: The checkpoint's data state.
        seed: The seed of the run.
        allowed_changes: The settings that may differ.
        resume: Whether training continues. To evaluate, only the ids must be the same.
        has_explicit_fields: Whether the user provided the fields.
        position: The state of the training dataloader, in a loop without a Trainer.

    Raises:
        ValueError: A setting outside ``allowed_changes`` differs.
    """
    saved_fields = state.settings["fields"]
    field_settings = pipeline.field_settings if resume or has_explicit_fields else saved_fields
    saved_ids, current_ids = map(pipeline.select_id_settings, (saved_fields, field_settings))
    saved, current = {"fields": saved_ids}, {"fields": current_ids}
    if resume:
        saved, current = dict(state.settings), pipeline.describe_inputs(seed)
        if current["train"] != saved["train"]:
            pipeline = restore_file_order(pipeline, state)
            current = pipeline.describe_inputs(seed)
        if state.progress:
            position = (state.progress["sampler_state"] or {}) | {"step": state.progress["step"]}
        current |= _omit_additions(saved, current, current_ids, position or {})
    changed = check_compatibility(saved, current, allowed_changes)
    pipeline = pipeline.with_saved_phase(None)
    if not any(find_differences(saved_ids, current_ids)):
        encoders = FieldEncoders.from_state(
            state.encoders, pipeline.builder.fields if has_explicit_fields else None
        )
        pipeline = pipeline.with_checkpoint(encoders, field_settings, state.causal)
    restarts_epoch = not changed.isdisjoint({"seed", "fields"})
    if not restarts_epoch and not changed.isdisjoint({"train", "batching"}):
        saved_phase = _find_saved_phase(pipeline, state, seed)
        pipeline, restarts_epoch = pipeline.with_saved_phase(saved_phase), saved_phase is None
    keeps_history = not restarts_epoch and changed.isdisjoint({"augment", "skip_steps"})
    return pipeline, ResumeChanges(restarts_epoch, keeps_history, pipeline.saved_phase)


def restore_file_order(pipeline: DataPipeline, state: DataState) -> DataPipeline:
    """Return ``pipeline`` with the training records of ``state`` first in each corpus, in their saved order.

    A corpus keeps its progress only if new examples are last. But a glob sorts ``part-10`` before ``part-2``,
    and records may be appended to any file.
    """
    sources = pipeline.sources.get("train", {})
    restored = {name: _restore_input_order(pipeline, state, name, source) for name, source in sources.items()}
    is_unchanged = all(restored[name] is source for name, source in sources.items())
    return pipeline if is_unchanged else pipeline.with_training_sources(restored)


def _restore_input_order(pipeline: DataPipeline, state: DataState, name: str, source: Source) -> Source:
    source = get_original_source(source)
    hashes = pipeline.hash_inputs(source)
    candidates = filter(state.file_hashes.__contains__, [name, *state.file_hashes])  # it may be renamed
    saved_name = next((each for each in candidates if set(hashes) & set(state.file_hashes[each])), name)
    saved_hashes = state.file_hashes.get(saved_name, ())
    saved_ranges = state.file_ranges.get(saved_name, ())
    ranges = find_input_ranges(
        hashes, get_input_names(source, len(hashes)), saved_hashes, list(starmap(SavedRange, saved_ranges))
    )
    if ranges != list(map(InputRange, range(len(hashes)))):
        with suppress(FileNotFoundError):  # only its prepared store exists, which has a fixed order
            return reorder_inputs(restore_source(source), ranges)
    return source


def _omit_additions(
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    id_settings: Mapping[str, Any],
    position: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the settings in ``current`` without additions that cannot contradict the run so far."""
    step = position.get("step", 0)
    # A phase whose `start_tokens` the last step has reached starts now, as it would have without the resume.
    last_step_tokens = position["tokens"][0] if step and "tokens" in position else -1

    def has_started(phase: Mapping[str, Any]) -> bool:
        if phase["start_tokens"] is None:
            return bool(phase["start_step"] < step)
        return bool(phase["start_tokens"] <= last_step_tokens)

    def is_compared(name: str, key: str) -> bool:
        # Earlier releases did not record the loader settings of custom fields.
        return key in id_settings[name] or key in saved["fields"].get(name, (key,))

    return {
        "phases": [
            phase
            for phase in current["phases"]
            if has_started(phase) or any(not any(find_differences(each, phase)) for each in saved["phases"])
        ],
        "skip_steps": [
            each for each in current["skip_steps"] if each[0] < step or each in saved["skip_steps"]
        ],
        "fields": {
            name: {key: value for key, value in settings.items() if is_compared(name, key)}
            for name, settings in current["fields"].items()
        },
    }


def _find_saved_phase(pipeline: DataPipeline, state: DataState, seed: int) -> Mapping[str, Any] | None:
    """Return the first phase of the checkpoint's run, or None if what it has drawn cannot be determined."""
    stored = state.first_phase or _reconstruct_first_phase(pipeline, state, seed)
    if stored is None:
        _logger.warning(
            "The epoch restarts: a checkpoint of an earlier release does not record the lengths of a corpus "
            "that has since changed. To continue the epoch, resume with the old data and save first."
        )
        return None
    settings = PhaseSettings.from_dict(stored["settings"])
    sources = pipeline.get_training_corpora(seed).find_sources(settings.corpora)
    missing = [
        corpus.name for corpus, source in zip(settings.corpora, sources, strict=True) if source is None
    ]
    for name in missing:
        if name in pipeline.sources["train"]:
            _logger.warning(
                f"{name}: the corpus no longer starts with the checkpoint's examples, so it starts a new "
                "pass. To keep its progress, only add files, or append records to them."
            )
    if missing and isinstance(settings.batching, Buckets) and settings.batching.unique_by:
        _logger.warning(
            f"The epoch restarts: under `unique_by`, its order depended on the values of {missing}."
        )
        return None
    return stored


def _reconstruct_first_phase(pipeline: DataPipeline, state: DataState, seed: int) -> Mapping[str, Any] | None:
    """Return the first phase of a checkpoint that does not record it, if all of its corpora are unchanged."""
    saved = state.settings["train"]
    unused = dict(zip(pipeline.sources["train"], pipeline.get_store_hashes("train"), strict=True))
    names = []
    for content in saved["content"] if saved else [None]:
        if (name := next((each for each in unused if unused[each] == content), None)) is None:
            return None
        names.append(name)
        del unused[name]
    rates = dict(saved["mixture"] or {})
    mixture = Mixture(dict.fromkeys(names), rates.pop("weights", None) or None, **rates)
    corpora = pipeline.get_training_corpora(seed)
    return StartedPhase(
        corpora, corpora.describe_mixture(parse_batching(state.settings["batching"]), mixture)
    ).to_dict()
