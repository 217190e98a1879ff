"""Lightning callbacks for seeding, random state, monitoring, token budgets and predictions.

The DataModule installs all but `PredictionWriter` and `TokenBudget`. Pass an instance to the Trainer to set
its options.
"""

from lit_seq.callbacks.checkpoint_io import AtomicCheckpointIO
from lit_seq.callbacks.monitor import DataMonitor
from lit_seq.callbacks.prediction_writer import PredictionWriter
from lit_seq.callbacks.rng import get_rng_state, set_rng_state, set_seed
from lit_seq.callbacks.rng_checkpoint import RNGCheckpoint
from lit_seq.callbacks.seeding import Seeding, seed_batch
from lit_seq.callbacks.token_budget import TokenBudget
from lit_seq.callbacks.token_counter import TokenCounter

__all__ = [
    "AtomicCheckpointIO",
    "DataMonitor",
    "PredictionWriter",
    "RNGCheckpoint",
    "Seeding",
    "TokenBudget",
    "TokenCounter",
    "get_rng_state",
    "seed_batch",
    "set_rng_state",
    "set_seed",
]
