"""Give DDP's gradient buckets the same layout at every step.

DDP rebuilds its buckets after the first backward pass of each process. The layout determines the order in
which the gradients of three or more ranks are summed, so the first step of a resumed run would round
differently from the same step of the uninterrupted run.

That first pass is run here through DDP's public ``forward``. Only two constructor arguments have no public
accessor, and are read from undocumented attributes.

With ``static_graph``, DDP learns from the first pass how often each parameter is used, so that pass must be a
real one. The buckets are then rebuilt without a pass, through two private methods of DDP's reducer.
"""

from functools import partial
from typing import Final

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from lit_seq.callbacks.distributed import redirect_forward
from lit_seq.lightning_patches.patching import override_attributes

_LATEST_TESTED_TORCH: Final = "2.16"


def check_ddp_attributes(model: nn.Module | None) -> None:
    """Check the undocumented attributes that `initialize_ddp_buckets` reads, if ``model`` is a DDP.

    Raises:
        RuntimeError: This version of torch has changed one of them.
    """
    for name in ("find_unused_parameters", "static_graph"):
        if isinstance(model, DistributedDataParallel) and not isinstance(getattr(model, name, None), bool):
            raise RuntimeError(
                f"Exact resume needs `DistributedDataParallel.{name}`, which torch {torch.__version__} has "
                f"removed or changed. Upgrade lit_seq, install torch {_LATEST_TESTED_TORCH}, or disable "
                'exact resume with `callbacks={"resume": False}` on the DataModule.'
            )


def patch_static_graph_wrapping(trainer: Trainer) -> None:
    """Make a DDP with ``static_graph`` list the modules in reverse, the order in which gradients arrive."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and strategy._ddp_kwargs.get("static_graph"):
        vars(strategy)["_setup_model"] = partial(_wrap_in_reverse_order, strategy)


def initialize_ddp_buckets(trainer: Trainer) -> None:
    """Give the buckets their final layout. It costs at most one all-reduce, and does not run the model."""
    ddp = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel):
        return
    if ddp.static_graph:
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()
        return
    if ddp.find_unused_parameters:
        return  # DDP keeps its initial layout
    with redirect_forward(ddp.module, lambda: _create_zero_losses(ddp.module)):
        # Gradients arrive in reverse order of definition, as in a real pass, so reduction still overlaps it.
        torch.autograd.backward(ddp(None))
    ddp.zero_grad()


def rebuild_ddp(trainer: Trainer) -> None:
    """Wrap the model again, because DDP never reduces the gradient of a parameter that it found frozen."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and isinstance(ddp := strategy.model, DistributedDataParallel):
        ddp._remove_autograd_hooks()  # type: ignore[no-untyped-call]
        strategy.model = ddp.module
        strategy.configure_ddp()
        initialize_ddp_buckets(trainer)


def _wrap_in_reverse_order(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    # Buckets are reduced in order, so with the first layer in bucket 0, all would wait for its gradient.
    list_modules = model.named_modules
    with override_attributes(
        model, named_modules=lambda *arguments, **options: reversed([*list_modules(*arguments, **options)])
    ):
        return type(strategy)._setup_model(strategy, model)


def _create_zero_losses(model: nn.Module) -> list[Tensor]:
    """Return a scalar for each trainable parameter, whose gradient is zero and has the usual sparsity."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    sparse_weights = {embedding.weight for embedding in embeddings if embedding.sparse}
    return [_create_zero_loss(p, p in sparse_weights) for p in model.parameters() if p.requires_grad]


def _create_zero_loss(parameter: Tensor, is_sparse: bool) -> Tensor:
    if is_sparse:
        parameter = F.embedding(parameter.new_zeros(1, dtype=torch.int64), parameter, sparse=True)
    return parameter.sum().real * 0
