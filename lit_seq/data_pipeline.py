"""The data pipeline without Lightning: it connects the encoded splits to their samplers and transforms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch

from lit_seq.attention import ModelFormat, PackedFormat, build_packed_attention
from lit_seq.augment import Chain, Lookahead, TransformPipeline, Transforms
from lit_seq.augment.field_info import TextFieldInfo
from lit_seq.batch import Batch, LossUnit
from lit_seq.batching import (
    Batching,
    BatchSampler,
    DistributedBatchSampler,
    DistributedConfig,
    Mixture,
    Packing,
)
from lit_seq.batching.phases import PhasedBatchSampler, Schedule, StartedPhase, TrainingCorpora
from lit_seq.checkpoint import DataState, describe_settings
from lit_seq.core.hashing import hash_json
from lit_seq.core.types import Split
from lit_seq.encoded_splits import HASH_LENGTH, EncodedSplits
from lit_seq.fields import FieldEncoders, TextEncoder
from lit_seq.labels import shift_labels
from lit_seq.loading import SequenceDataLoader, SplitDataset
from lit_seq.loading.fingerprint import hash_prefix
from lit_seq.split_samplers import create_batch_sampler, create_dataset, log_omitted_tokens


@dataclass(frozen=True, eq=False, kw_only=True)
class DataPipeline(EncodedSplits):
    """An immutable description of a run's data. What derives from it is computed on first use and memoized.

    The seed is an argument of the methods, because Lightning's global seed may be set after construction.

    Attributes:
        batching: The batching mode.
        augment: The transforms, as the user provided them.
        mixture: The weights of the training corpora, if there are several.
        loss_unit: What ``loss_weight`` counts, or None for the dataloader's default.
        schedule: The phases and the skipped steps of the training split.
        restored_causal: The `DataState.causal` of a checkpoint, which applies if there is no objective.
        saved_phase: The `DataState.first_phase` of a checkpoint whose corpora or batching mode differ.
    """

    batching: Batching
    augment: Transforms
    mixture: Mixture | None = None
    loss_unit: LossUnit | None = None
    schedule: Schedule = field(default_factory=Schedule)
    restored_causal: bool | None = None
    saved_phase: Mapping[str, Any] | None = field(default=None, repr=False)
    _samplers: dict[tuple[Split, str | None, int], tuple[SplitDataset, BatchSampler]] = field(
        default_factory=dict, init=False, repr=False
    )
    _training_corpora: dict[int, TrainingCorpora] = field(default_factory=dict, init=False, repr=False)
    _first_phases: dict[int, Mapping[str, Any]] = field(default_factory=dict, init=False, repr=False)
    _phase_pipelines: dict[str, "DataPipeline"] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        # Samplers reference mapped arrays, which would be pickled in full, and are cheap to recreate.
        return vars(self) | {"_samplers": {}, "_training_corpora": {}}

    @cached_property
    def transforms(self) -> TransformPipeline:
        """The transforms, bound to the fitted fields."""
        vocabs = {name: encoder.vocab for name, encoder in self.encoders.items() if encoder.vocab is not None}
        transforms = TransformPipeline(
            self.augment, self.encoders, vocabs, packed=isinstance(self.batching, Packing)
        )
        for name in self.encoders:
            target = self.encoders[transforms.get_label_field("train", name)]
            if target.name != name and isinstance(target, TextEncoder):
                target.check_target_language()
        return transforms

    @cached_property
    def lookahead(self) -> Lookahead:
        """Applies `transforms` to several of a dataloader's batches at once."""
        return Lookahead(self.transforms)

    @cached_property
    def causal(self) -> bool:
        """Whether a token must not attend to later ones, by the first setting that determines it."""
        explicit = self.batching.causal if isinstance(self.batching, Packing) else None
        if self.has_unpacked_text:  # the objective and the tokenizer do not describe the frames
            return bool(explicit)
        candidates = (explicit, self._objective_causal, *(each.causal for each in self.encoders.values()))
        has_no_target = all(encoder.role != "target" for encoder in self.encoders.values())
        return next((value for value in candidates if value is not None), has_no_target)

    @property
    def has_unpacked_text(self) -> bool:
        """Whether frames are packed, and a text beside them has a row for each example."""
        texts = self.transforms.fields.values()
        return isinstance(self.batching, Packing) and any(not text.packed for text in texts)

    @cached_property
    def left_padded_text(self) -> TextFieldInfo | None:
        """The only text field, if a split may pad it on the left. With several, their models are unknown."""
        texts = list(self.transforms.fields.values())
        if len(texts) != 1 or (text := texts[0]).packed:
            return None
        encoders = self._get_prediction_encoders() if "predict" in self.sources else self.encoders
        return text if encoders[text.name].pad_left else None

    @property
    def _objective_causal(self) -> bool | None:
        return self.restored_causal if self.transforms.causal is None else self.transforms.causal

    def with_saved_phase(self, saved_phase: Mapping[str, Any] | None) -> Self:
        """Return a pipeline that continues a run whose `DataState.first_phase` was ``saved_phase``."""
        if saved_phase is self.saved_phase:
            return self
        return self._replace_with_encoders(saved_phase=saved_phase)

    def for_batching(self, batching: Batching) -> "DataPipeline":
        """Return the pipeline that collates and transforms the batches of a phase with ``batching``."""
        if batching == self.batching:
            return self
        if (mode := repr(batching)) not in self._phase_pipelines:
            self._phase_pipelines[mode] = self._replace_with_encoders(batching=batching, schedule=Schedule())
        return self._phase_pipelines[mode]

    def for_batch(self, batch: Batch) -> "DataPipeline":
        """Return the result of `for_batching` for the phase of ``batch``."""
        mode = batch["meta"].get("batching")
        return self if mode is None else self._phase_pipelines[mode]

    @property
    def batching_modes(self) -> list[Batching]:
        """The distinct batching modes of the DataModule and of its phases."""
        return list(
            dict.fromkeys([self.batching, *filter(None, (each.batching for each in self.schedule.phases))])
        )

    def with_checkpoint(
        self, encoders: FieldEncoders, field_settings: Mapping[str, Any], causal: bool | None
    ) -> Self:
        """Return a pipeline with these values as its ``restored_*`` attributes.

        Open stores are shared if their ids stay the same.
        """
        has_same_ids = self._stores and self.encoders.fingerprint == encoders.fingerprint
        return replace(
            self,
            restored_encoders=encoders,
            restored_field_settings=field_settings,
            restored_causal=causal,
            _stores=dict(self._stores) if has_same_ids else {},
        )

    def create_dataloader(
        self,
        split: Split,
        name: str | None,
        seed: int,
        config: DistributedConfig,
        device: torch.device | None = None,
    ) -> SequenceDataLoader:
        """Return a new dataloader, positioned at the start of epoch 0.

        Args:
            split: The split to load.
            name: One corpus of the split, or None for all of them.
            seed: Determines the order and the keys of the transforms.
            config: The rank whose batches are loaded.
            device: The accelerator to pin memory for, if any.
        """
        if (split, name, seed) not in self._samplers:
            self._samplers[split, name, seed] = self._create_sampler(split, name, seed, log=config.rank == 0)
        dataset, batch_sampler = self._samplers[split, name, seed]
        if split != "train" or name is not None:
            return self._create_dataloader(
                dataset, DistributedBatchSampler(batch_sampler, config), split, device
            )
        _ = self.training_files  # computed now, because the files may change before the first checkpoint
        corpora = self.get_training_corpora(seed)
        sampler = PhasedBatchSampler(
            batch_sampler, config, corpora, self.batching, self.schedule, self.saved_phase
        )
        loader = self._create_dataloader(dataset, sampler, split, device)
        for batching in self.batching_modes:  # a mode that does not suit the transforms raises now
            loader.for_batching(batching)
        return loader

    def get_training_corpora(self, seed: int) -> TrainingCorpora:
        """Return the training split as phases see it."""
        if seed not in self._training_corpora:
            stores = self.get_stores("train")
            columns = [store.columns for store in stores.values()]
            self._training_corpora[seed] = TrainingCorpora(
                {name: len(store) for name, store in stores.items()},
                self.mixture,
                lambda batching: self.for_batching(batching)._create_template(seed),
                lambda source, example_count: hash_prefix(columns[source], example_count),
                seed,
                hash_json(describe_settings(self.field_settings)),
            )
        return self._training_corpora[seed]

    def apply_transforms(self, batch: Batch, model_format: ModelFormat) -> Batch:
        """Run the transforms on the batch's device, and convert the result to ``model_format``."""
        transformed = self.lookahead.apply_transforms(batch)
        if model_format.shift_labels:
            transformed = shift_labels(transformed)
        if (text := self.left_padded_text) and "position_ids" in transformed[text.name]:
            transformed = model_format.adapt_left_padding(transformed, text.name)
        if not isinstance(self.batching, Packing):
            return transformed
        packed_format = model_format.packed or self._get_default_format(self.batching, model_format.dtype)
        name, lengths = next(iter(transformed["meta"]["lengths"].items()))
        if packed_format.attention == "varlen" and lengths is not batch["meta"]["lengths"][name]:
            # A transform has changed the lengths, which only the device knows.
            transformed["meta"]["packed_size"] = int(lengths.sum()), int(lengths.max())
        aligned_fields = [other for other, encoder in self.encoders.items() if encoder.follows == name]
        return build_packed_attention(transformed, packed_format, aligned_fields)

    def get_data_state(self, seed: int) -> DataState:
        """Return what a checkpoint stores, with the training corpora as they were when they were built."""
        hashes = self.get_store_hashes("train") if "train" in self.sources else []
        if hashes and seed not in self._first_phases:
            corpora = self.get_training_corpora(seed)
            self._first_phases[seed] = StartedPhase(
                corpora, corpora.resolve_settings(self.batching)
            ).to_dict()
        settings, first_phase = self._describe(seed, hashes), self._first_phases.get(seed)
        encoders, causal = self.encoders.state(), self._objective_causal
        return DataState(encoders, settings, causal, None, first_phase, *self.training_files)

    def describe_inputs(self, seed: int) -> dict[str, Any]:
        """Return `DataState.settings` for the training files as they are now, without building anything."""
        sources = self.sources.get("train", {}).values()
        return self._describe(
            seed, [self.builder.compute_content_hash(each)[:HASH_LENGTH] for each in sources]
        )

    def describe_outputs(self, seed: int, splits: Iterable[Split]) -> dict[str, Any]:
        """Return what all ranks must share: the settings, and hashes of the vocabularies and ``splits``."""
        hashes: dict[str, Any] = {
            split: self.get_store_hashes(split) for split in splits if split in self.sources
        }
        settings = {name: value for name, value in self._describe(seed, []).items() if name != "train"}
        settings["remote_cache"] = self.builder.storage.is_remote  # it sets the size of an all-reduce
        return {**settings, **hashes, "vocabularies": self.encoders.fingerprint[:HASH_LENGTH]}

    def _get_default_format(self, packing: Packing, dtype: torch.dtype | None) -> PackedFormat:
        """Return the format that the settings give without a model to verify it on."""
        first_position = packing.first_position
        if first_position is None:
            first_position = max(encoder.first_position for encoder in self.encoders.values())
        attention = "mask" if packing.attention == "auto" else packing.attention
        return PackedFormat(attention, self.causal, first_position, dtype)

    def _describe(self, seed: int, train_hashes: list[str]) -> dict[str, Any]:
        mixture = self.mixture and describe_settings(self.mixture.get_settings())
        return {
            "train": {"content": train_hashes, "mixture": mixture} if train_hashes else None,
            "seed": seed,
            "batching": describe_settings(self.batching) | {"loss_unit": self.loss_unit},
            "augment": describe_settings(Chain(self.augment).transforms),
            "fields": self.field_settings,
            **self.schedule.describe(list(self.sources.get("train", ()))),
        }

    def _get_prediction_encoders(self) -> FieldEncoders:
        """Return the encoders, with prompts padded on the left if a causal model will continue them."""
        has_target = any(encoder.role == "target" for encoder in self.encoders.values())
        # A transform is bound to the padding side of the field's settings.
        if has_target or self._objective_causal is False or self.transforms.get_transforms("predict"):
            return self.encoders
        return FieldEncoders(
            {
                name: each.with_prompt_settings() if each.field.has_prompts else each
                for name, each in self.encoders.items()
            }
        )

    def _create_dataloader(
        self,
        dataset: SplitDataset,
        sampler: DistributedBatchSampler,
        split: Split,
        device: torch.device | None,
    ) -> SequenceDataLoader:
        track_batches, get_phase_loader = (
            self.lookahead.track_batches,
            partial(self._create_phase_loader, sampler),
        )
        return SequenceDataLoader(
            dataset, sampler, self.transforms, split, device, track_batches, self.loss_unit, get_phase_loader
        )

    def _create_phase_loader(
        self, sampler: DistributedBatchSampler, batching: Batching
    ) -> SequenceDataLoader | None:
        if (pipeline := self.for_batching(batching)) is self:
            return None
        return pipeline._create_dataloader(pipeline._create_dataset("train", None), sampler, "train", None)

    def _create_template(self, seed: int) -> BatchSampler:
        return create_batch_sampler(
            self._create_dataset("train", None), self.batching, "train", seed, plan=False
        )

    def _create_dataset(self, split: Split, name: str | None) -> SplitDataset:
        encoders = self._get_prediction_encoders() if split == "predict" else self.encoders
        return create_dataset(self, split, name, encoders, self.batching, self.causal)

    def _create_sampler(
        self, split: Split, name: str | None, seed: int, log: bool
    ) -> tuple[SplitDataset, BatchSampler]:
        dataset, mixture = self._create_dataset(split, name), self.mixture if split == "train" else None
        sampler = create_batch_sampler(dataset, self.batching, split, seed, mixture)
        if log:
            log_omitted_tokens(self.get_stores(split) if name is None else [name], dataset, sampler)
        return dataset, sampler
