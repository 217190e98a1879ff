"""Create the dataset and the batch sampler of a split, and report what they omit."""

import logging
from collections.abc import Iterable

from lit_seq.batching import Batching, BatchSampler, Mixture
from lit_seq.core.types import Split
from lit_seq.encoded_splits import EncodedSplits
from lit_seq.fields import FieldEncoders
from lit_seq.loading import PairSampler, SplitDataset

_logger = logging.getLogger("lit_seq")


def create_dataset(
    splits: EncodedSplits,
    split: Split,
    name: str | None,
    encoders: FieldEncoders,
    batching: Batching,
    causal: bool,
) -> SplitDataset:
    """Return the corpus ``name`` of ``split``, or all of them. The other arguments are `SplitDataset`'s.

    Raises:
        ValueError: A corpus has no examples, or a field rejects its statistics.
    """
    stores = {corpus: store for corpus, store in splits.get_stores(split).items() if name in (None, corpus)}
    file_names = [splits.sources[split][corpus].names for corpus in stores]
    for store, names in zip(stores.values(), file_names, strict=True):
        if not len(store):  # only a predict split can be built without examples
            raise ValueError(f"There are no examples in {names[0]}, so there are no batches to load.")
    for corpus, store in stores.items():
        for field_name, statistics in store.info["fields"].items() if split != "predict" else ():
            encoders[field_name].field.check_statistics(field_name, corpus, statistics, len(store))
    return SplitDataset(list(stores.values()), encoders, batching, file_names, causal)


def create_batch_sampler(
    dataset: SplitDataset,
    batching: Batching,
    split: Split,
    seed: int,
    mixture: Mixture | None = None,
    plan: bool = True,
) -> BatchSampler:
    """Return the `BatchSampler` that suits the fields of ``dataset``."""
    if dataset.pair_field:
        return PairSampler(dataset, batching, split, seed, mixture, plan=plan)
    return BatchSampler(dataset.dataset_lengths, batching, split, seed, mixture, plan=plan)


def log_omitted_tokens(names: Iterable[str], dataset: SplitDataset, sampler: BatchSampler) -> None:
    """Log what the build has truncated in each of the corpora ``names``, and what exceeds a row."""
    for corpus, store, overflows in zip(names, dataset.stores, sampler.overflows, strict=True):
        for name, counts in store.info["fields"].items():
            if truncated := [f"{key} = {n:,}" for key, n in counts.items() if key.startswith("truncated")]:
                _logger.warning(f"{corpus}: in the field {name!r}, {', '.join(truncated)}")
        if overflows:
            _logger.log(
                logging.WARNING if overflows.omitted_tokens else logging.INFO, f"{corpus}: {overflows}"
            )
