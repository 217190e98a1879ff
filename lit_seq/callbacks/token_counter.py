"""Count the tokens that a run has trained on."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info

from lit_seq.batch import Meta
from lit_seq.callbacks.protocols import get_batch_metadata, get_datamodule

_CHECKPOINT_KEY = "lit_seq_tokens"


class _StepCounts(NamedTuple):
    global_step: int
    tokens: dict[str, int]
    passes: dict[str, float]


class TokenCounter(Callback):
    """Sum the tokens of the complete optimizer steps of a run, over all ranks and across resumes.

    Every rank has the same totals, without communication: they are sums of ``meta["step_tokens"]`` and
    ``meta["step_passes"]``. A corpus keeps its entries after it is removed from the run.

    Attributes:
        tokens: The tokens of each training corpus, by name. A single corpus has the name "train".
        passes: The passes over each: the segments sampled from it, divided by the number that it has.
    """

    def __init__(self) -> None:
        self.tokens: Counter[str] = Counter()
        self.passes: dict[str, float] = {}
        self._names: list[str] = []
        self._pending: _StepCounts | None = None

    def count_tokens(self, trainer: Trainer) -> int:
        """Return the tokens of all corpora, including a step whose ``on_train_batch_end`` has yet to run."""
        pending = self._pending
        # Under manual optimization, `global_step` may advance before the step is complete.
        if (
            pending
            and pending.global_step != trainer.global_step
            and trainer.lightning_module.automatic_optimization
        ):
            self._add_pending_step()
        return self.tokens.total()

    def get_metrics(self, trainer: Trainer) -> dict[str, float]:
        """Return the totals under the keys that `DataMonitor` logs, or nothing before the first step."""
        total = self.count_tokens(trainer)
        metrics: dict[str, float] = {"data/tokens": total} if self.passes else {}
        for name, passes in self.passes.items():
            suffix = f"/{name}" if len(self.passes) > 1 else ""
            metrics |= {f"data/tokens{suffix}": self.tokens[name], f"data/passes{suffix}": passes}
        return metrics

    def set_pending_step(self, trainer: Trainer, metadata: Iterable[Meta | None]) -> None:
        """Count the sampler's steps in ``metadata``, one batch of each, when the optimizer has stepped."""
        self._pending = pending = _StepCounts(trainer.global_step, Counter(), defaultdict(float))
        for meta in metadata:
            if meta and "step_tokens" in meta:
                count = len(meta["step_tokens"])
                names = self._names if len(self._names) == count else map(str, range(count))
                for name, tokens, passes in zip(names, meta["step_tokens"], meta["step_passes"], strict=True):
                    pending.tokens[name] += tokens
                    pending.passes[name] += passes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data, self._pending = get_datamodule(trainer), None
        self._names = list(data.pipeline.sources.get("train", ())) if data else []
        if (
            stage == TrainerFn.FITTING and trainer.global_step == 0
        ):  # this instance may have counted another Trainer's run
            self.tokens, self.passes = Counter(), {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.set_pending_step(trainer, [get_batch_metadata(batch)])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not pl_module.automatic_optimization:
            self._add_pending_step()
        self.count_tokens(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.count_tokens(trainer)
        checkpoint[_CHECKPOINT_KEY] = {"tokens": dict(self.tokens), "passes": dict(self.passes)}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            if _CHECKPOINT_KEY not in checkpoint:
                rank_zero_info("The checkpoint has no token counts, so `data/tokens` starts from 0 here.")
            state = checkpoint.get(_CHECKPOINT_KEY, {"tokens": {}, "passes": {}})
            self.tokens, self.passes, self._pending = Counter(state["tokens"]), dict(state["passes"]), None

    def _add_pending_step(self) -> None:
        if pending := self._pending:
            self._pending = None
            self.tokens.update(pending.tokens)
            self.passes |= {name: self.passes.get(name, 0) + value for name, value in pending.passes.items()}
