"""Low-rank adapters, through ``peft``."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lit_seq.core.config import ConfigBase
from lit_seq.core.validation import check_integer
from lit_seq.fields.tokenization.pretrained import import_hf_module


@dataclass(frozen=True)
class Lora(ConfigBase):
    """Freeze a model, and train low-rank updates of its linear layers. A classification head trains in full.

    Args:
        rank: The rank of each update. None trains the complete model without adapters.
        alpha: Each update is scaled by ``alpha / rank``. The default is ``2 * rank``.
        dropout: The dropout probability of an adapter's input.
        target_modules: The names of the layers to adapt, a regular expression, or ``"all-linear"``.

    Raises:
        ValueError: ``rank`` is not a positive integer, or is None although another setting is provided.
    """

    rank: int | None = None
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: str | Sequence[str] = "all-linear"

    def __post_init__(self) -> None:
        has_settings = self.alpha is not None or self.dropout or self.target_modules != Lora.target_modules
        check_integer("lora.rank", self.rank, 1, optional=not has_settings)

    def add_adapters(self, model: Any, has_new_head: bool) -> Any:
        """Return ``model`` with adapters. A new head is all that is outside ``model.base_model``.

        Raises:
            ValueError: ``target_modules`` includes a layer whose weight another layer shares.
        """
        if self.rank is None:
            return model
        peft = import_hf_module("peft")
        head_names = [
            name
            for name, child in model.named_children()
            if has_new_head and child is not model.base_model and list(child.parameters())
        ]
        config = peft.LoraConfig(
            modules_to_save=head_names or None,
            exclude_modules=rf"({'|'.join(head_names)})(\..*)?" if head_names else None,
            r=self.rank,
            lora_alpha=2 * self.rank if self.alpha is None else self.alpha,
            lora_dropout=self.dropout,
            target_modules=self.target_modules,
        )
        weights = dict(model.named_parameters(remove_duplicate=False))
        use_counts = Counter(weights.values())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers
            adapted = peft.get_peft_model(model, config)
        targets = adapted.base_model.targeted_module_names
        if tied := [name for name in targets if use_counts[weights.get(f"{name}.weight")] > 1]:
            raise ValueError(
                f"`lora.target_modules` must not include a layer with tied weights, got {tied}. Merging its "
                "adapter would also change the other layer, so remove it."
            )
        return adapted
