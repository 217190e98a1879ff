"""A Ray cluster of several nodes on this machine, which connects to nothing else."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def start_ray_cluster(node_count: int) -> Iterator[Any]:
    """Connect to a new cluster of a head without CPUs and ``node_count`` nodes with one."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray must not be imported yet, because it reads its network settings only once.")
    with tempfile.TemporaryDirectory() as directory:  # the paths of sockets must be short
        # Even with its usage reports off, Ray asks cloud metadata services where it runs, unless this says.
        Path(directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            "HOME": directory,
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps the cluster on loopback
        }
        with patch.dict(os.environ, environment):
            import ray
            from ray.cluster_utils import Cluster

            options = {"object_store_memory": 80 << 20, "include_dashboard": False}
            cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **options})
            try:
                for _ in range(node_count):
                    cluster.add_node(num_cpus=1, **options)
                ray.init(cluster.address, log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
