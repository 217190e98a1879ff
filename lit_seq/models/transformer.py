"""The layers of the reference model. Checkpoints store the attribute names of their submodules.

In shapes, R is the number of rows, W their padded width, D the hidden size and N the number of targets.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ROTARY_BASE = 10_000
_CLUSTER_CUTOFFS = (2_000, 20_000)


class Transformer(nn.Module):
    """Pre-norm blocks with rotary position embeddings, which impose no maximum sequence length.

    Args:
        hidden_size: The size D of a hidden state.
        num_layers: The number of blocks.
        num_heads: The number of attention heads in a block.
        dropout: The dropout probability of each residual branch.
    """

    def __init__(self, hidden_size: int, num_layers: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        blocks = (TransformerBlock(hidden_size, num_heads, dropout) for _ in range(num_layers))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(hidden_size)
        self._frequency_count = hidden_size // num_heads // 2

    def forward(self, states: Tensor, position_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the final hidden states [R, W, D].

        Args:
            states: The token embeddings [R, W, D].
            position_ids: [R, W].
            attention_mask: Bool [R, W or 1, W], true where a query may attend to a key.
        """
        exponents = torch.arange(self._frequency_count, device=states.device) / self._frequency_count
        angles = position_ids[:, None, :, None] * _ROTARY_BASE**-exponents
        cos, sin = angles.cos().to(states.dtype), angles.sin().to(states.dtype)
        for block in self.blocks:
            states = block(states, cos, sin, attention_mask[:, None])
        normalized: Tensor = self.norm(states)
        return normalized


class TransformerBlock(nn.Module):
    """Self-attention and a feed-forward network, each in a pre-norm residual branch."""

    def __init__(self, hidden_size: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        # The query, key and value projection, the output projection, and the feed-forward network.
        qkv_size = 3 * hidden_size
        self.project = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, qkv_size, bias=False))
        self.merge = nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU(),
            nn.Linear(4 * hidden_size, hidden_size),
            nn.Dropout(dropout),
        )

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, attention_mask: Tensor) -> Tensor:
        """Transform ``states`` [R, W, D], given the cosines and sines of the rotary angles."""
        query, key, value = self.project(states).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = _apply_rotary_embedding(query, cos, sin), _apply_rotary_embedding(key, cos, sin)
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        output: Tensor = states + self.feed(states)
        return output


def _apply_rotary_embedding(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = vectors.chunk(2, dim=-1)
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1).to(vectors.dtype)


class AdaptiveSoftmax(nn.Module):
    """An exact softmax that is cheap when high ids are rare, as in a vocabulary sorted by frequency.

    The head scores the frequent classes and each cluster of rare ones. A cluster's tail runs only on the
    targets in that cluster. Unlike `nn.AdaptiveLogSoftmaxWithLoss`, this accepts any number of classes and
    gives every parameter a gradient, which DDP requires.

    Args:
        hidden_size: The size D of a hidden state.
        num_classes: The number of classes.
    """

    def __init__(self, hidden_size: int, num_classes: int) -> None:
        super().__init__()
        cutoffs = [*(cutoff for cutoff in _CLUSTER_CUTOFFS if 2 * cutoff <= num_classes), num_classes]
        self._shortlist_size, self._clusters = cutoffs[0], list(pairwise(cutoffs))
        self.head = nn.Linear(hidden_size, self._shortlist_size + len(self._clusters))
        self.tails = nn.ModuleList()
        for depth, (start, stop) in enumerate(self._clusters, 1):
            tail_size = max(hidden_size >> depth, 1)
            projection = nn.Linear(hidden_size, tail_size, bias=False)
            self.tails.append(nn.Sequential(projection, nn.Linear(tail_size, stop - start)))

    def forward(self, states: Tensor) -> Tensor:
        """Return the log-probabilities [N, num_classes] for ``states`` [N, D]."""
        head_log_probs = self.head(states).log_softmax(-1)
        tail_log_probs = (
            head_log_probs[:, head_index, None] + tail(states).log_softmax(-1)
            for head_index, tail in enumerate(self.tails, self._shortlist_size)
        )
        return torch.cat([head_log_probs[:, : self._shortlist_size], *tail_log_probs], dim=-1)

    def compute_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy of ``targets`` [N] given ``states`` [N, D], or 0 if N is 0."""
        head_targets, loss_sum = targets, states.new_zeros((), dtype=torch.float32)
        for index, (tail, (start, stop)) in enumerate(zip(self.tails, self._clusters, strict=True)):
            in_cluster = (start <= targets) & (targets < stop)
            head_targets = head_targets.masked_fill(in_cluster, self._shortlist_size + index)
            loss_sum = loss_sum + _sum_cross_entropy(tail(states[in_cluster]), targets[in_cluster] - start)
        return (loss_sum + _sum_cross_entropy(self.head(states), head_targets)) / max(len(targets), 1)


def _sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, reduction="sum")
