"""Change the mixture, the batching or the corpora during a run, without repeating or losing data.

1. `phase` has the user's schedule, and `corpora` resolves each of its phases to `settings`.
2. `timeline` locates the phases and the skipped steps in the run. `token_search` does so for `start_tokens`.
3. At a phase's start, `prefix_draws` counts how often the preceding phase drew each segment, and
   `draw_counts` converts those counts to the new phase's segments, and to `fragments` of them.
4. `remainder` orders what is left of each corpus, `draw_plan` divides that into epochs, and `epoch_sampler`
   batches them. `started_phase` connects these steps.
5. `sampler` assigns the batches to ranks, and stores the list of phases with the position.
"""

from lit_seq.batching.phases.corpora import TrainingCorpora
from lit_seq.batching.phases.phase import Phase, Schedule
from lit_seq.batching.phases.sampler import PhasedBatchSampler
from lit_seq.batching.phases.settings import PhaseSettings, parse_batching
from lit_seq.batching.phases.started_phase import StartedPhase

__all__ = [
    "Phase",
    "PhaseSettings",
    "PhasedBatchSampler",
    "Schedule",
    "StartedPhase",
    "TrainingCorpora",
    "parse_batching",
]
