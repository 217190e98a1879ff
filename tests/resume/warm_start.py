"""Do once what each rank or each Trainer would repeat, at a higher cost than that of a test's training."""

from functools import cache

# Lightning imports torch.distributed.checkpoint lazily, and pyarrow imports pandas.
import pandas  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401
from fixed_costs import freeze_heap, remove_system_costs
from lightning.fabric.utilities import registry

import lit_seq.augment
import lit_seq.datamodule  # noqa: F401

# Each Trainer scans the entry points of all installed packages.
registry.entry_points = cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")

remove_system_costs()
freeze_heap()  # a collection would also copy the pages of these objects in each forked process
