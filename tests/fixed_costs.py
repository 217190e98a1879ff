"""Remove work that thousands of tests would repeat, and whose result none of them can observe."""

import atexit
import gc
import io
import os
import pickle
from functools import cache

import torch


def remove_system_costs():
    """Skip `fsync`, which matters only if the machine fails, and repeated searches for the CUDA driver."""
    os.fsync = lambda descriptor: None
    torch.cuda.device_count = cache(torch.cuda.device_count)
    atexit.register(gc.unfreeze)  # extension modules report frozen objects as leaks


def freeze_heap():
    """Exclude the existing objects, which are mostly modules, from later garbage collections."""
    gc.collect()
    gc.freeze()


def cache_config_parsing():
    """Make Hydra parse each YAML text and each interpolation once, and compose a job's config once."""
    import omegaconf.base
    from hydra._internal.hydra import Hydra
    from omegaconf import OmegaConf

    load_config, get_mode = OmegaConf.load, Hydra.get_mode
    parse_text = cache(lambda text: pickle.dumps(load_config(io.StringIO(text))))

    def load_cached_config(file):
        return pickle.loads(parse_text(file.read())) if hasattr(file, "read") else load_config(file)

    def get_overridden_mode(hydra, config_name, overrides):
        # Hydra composes the config only to read `hydra.mode`, which no config file of the tests sets.
        is_overridden = any("hydra.mode" in override for override in overrides)
        return get_mode(hydra, config_name, overrides) if is_overridden else None

    OmegaConf.load, Hydra.get_mode = staticmethod(load_cached_config), get_overridden_mode
    omegaconf.base.parse = cache(omegaconf.base.parse)
