"""Types and constants that several packages share."""

from collections.abc import Mapping
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

IGNORE: Final = -100
"""The label of a position without a loss: the default ``ignore_index`` of torch."""

type Split = Literal["train", "val", "test", "predict"]
type Overflow = Literal["split", "truncate", "crop", "drop", "error"]
type Ints = NDArray[np.int64]
type Arrays = Mapping[str, NDArray[Any]]
