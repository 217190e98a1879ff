"""Encode raw records and decode ids with a checkpoint's fields, without the corpus or Lightning."""

from typing import Any, Self

from lit_seq.augment import TransformPipeline
from lit_seq.batch import Batch
from lit_seq.batching import BatchSampler, Buckets, DistributedBatchSampler, DistributedConfig
from lit_seq.build import encode_in_memory
from lit_seq.checkpoint import Checkpoint, DataState
from lit_seq.fields import FieldEncoders
from lit_seq.loading import SequenceDataLoader, SplitDataset
from lit_seq.sources import Records
from lit_seq.vocab import Vocabulary


class Encoder:
    """The fitted fields of a run, for serving.

    Attributes:
        encoders: The settings, vocabulary and tokenizer of each field.
    """

    def __init__(self, encoders: FieldEncoders) -> None:
        self.encoders = encoders
        self._no_transforms = TransformPipeline([], encoders, {})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *, prompts: bool | None = None) -> Self:
        """Read the fields from a checkpoint or its path. No code from the file runs, and no weights are read.

        Args:
            checkpoint: A checkpoint, or its path.
            prompts: Whether a model will continue the texts, which are then padded and truncated on the left,
                and get no end token. The default is true for a causal objective, ``answer`` and ``chat``.

        Raises:
            ValueError: The checkpoint is corrupt, or was not saved with a `SequenceDataModule`.
        """
        state = DataState.from_checkpoint(checkpoint)
        encoders = FieldEncoders.from_state(state.encoders)
        if prompts is None:
            has_prompts = any(each.field.has_prompts for each in encoders.values())
            # A checkpoint of release 0.1 keeps the batches of its plain texts.
            is_causal = state.causal and "revision" in state.encoders
            prompts = is_causal or (has_prompts and state.causal is not False)
        if prompts:
            encoders = FieldEncoders({name: each.with_prompt_settings() for name, each in encoders.items()})
        return cls(encoders)

    def __call__(self, records: Any) -> Batch:
        """Encode ``records`` as the ``predict`` split would be.

        Args:
            records: Strings, if the fields read one column; or dicts, a dict of lists, or a table. Target
                columns may be absent.

        Returns:
            One padded batch in input order. ``batch["index"]`` is each row's record, because a long text
            may be split over several rows.
        """
        source = Records(records)
        store = encode_in_memory(source, self.encoders, word_ids=True)  # the caller may read them
        batching = Buckets(max_tokens=None, max_rows=2**31, by_length=False)
        dataset = SplitDataset([store], self.encoders, batching, [source.names])
        batch_sampler = BatchSampler(dataset.dataset_lengths, batching, "predict", seed=0)
        sampler = DistributedBatchSampler(batch_sampler, DistributedConfig())
        return next(SequenceDataLoader(dataset, sampler, self._no_transforms, "predict").batches(0))

    def vocab(self, field: str = "text") -> Vocabulary:
        """Return the vocabulary of ``field``."""
        return self.encoders[field].vocabulary

    def decode(self, ids: Any, field: str = "text") -> Any:
        """Convert the ids of one row or of a batch of ``field`` to text, tags or labels."""
        return self.encoders[field].decode(ids)
