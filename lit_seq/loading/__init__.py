"""Collate sampled segments from a store into batches of tensors."""

from lit_seq.loading.dataloader import SequenceDataLoader
from lit_seq.loading.dataset import SplitDataset
from lit_seq.loading.pair_sampler import PairSampler

__all__ = ["PairSampler", "SequenceDataLoader", "SplitDataset"]
