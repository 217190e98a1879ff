"""Compute the batches of an epoch from example lengths, and shard them across ranks.

1. `segments` divides each corpus into segments that fit a row, sorted by descending length.
   `segment_arrays` computes that order.
2. `sampling` decides how many samples of each length an epoch takes from each corpus.
3. The batching mode groups the samples into shuffle pools, and creates a `layout`, which assigns each slot
   of each batch to a pool. `epoch_plan` gives every epoch a layout with the same number of batches.
4. In each epoch, `batch_sampler` shuffles the batches and the segments of each pool. `unique_sampler`
   reorders a pool if the rows of a batch must have distinct values, and `balanced_order` orders a mixture of
   tokens.
5. `sharding` and `distributed_sampler` assign the batches to ranks.

`phases` builds on these to change the settings during a run.
"""

from lit_seq.batching.batch_sampler import BatchSampler, MicroBatchRanges, SegmentTable
from lit_seq.batching.buckets import Buckets
from lit_seq.batching.distributed_sampler import (
    DistributedBatchSampler,
    DistributedConfig,
    IterationRange,
    SampledSteps,
)
from lit_seq.batching.epoch_plan import Batching
from lit_seq.batching.length_index import DatasetLengths, FieldLengths
from lit_seq.batching.mixture import Mixture
from lit_seq.batching.packing import Packing
from lit_seq.batching.phases import Phase
from lit_seq.batching.segment_arrays import OverflowCounts
from lit_seq.batching.sharding import EpochSharding
from lit_seq.batching.windows import Windows

__all__ = [
    "BatchSampler",
    "Batching",
    "Buckets",
    "DatasetLengths",
    "DistributedBatchSampler",
    "DistributedConfig",
    "EpochSharding",
    "FieldLengths",
    "IterationRange",
    "MicroBatchRanges",
    "Mixture",
    "OverflowCounts",
    "Packing",
    "Phase",
    "SampledSteps",
    "SegmentTable",
    "Windows",
]
