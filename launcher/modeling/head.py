"""The head as the fused loss applies it: a linear layer, and perhaps a LoRA update of that."""

from typing import Any

from torch import Tensor, nn


def base_linear(head: nn.Module | None) -> nn.Linear | None:
    """None where the model returns its logits itself."""
    layer = getattr(head, "base_layer", head)
    return layer if isinstance(layer, nn.Linear) else None


def update_weight(head: Any) -> Tensor | None:
    """B of a head that peft has wrapped, as (vocabulary, rank)."""
    if not hasattr(head, "lora_B"):
        return None
    return head.lora_B["default"].weight


def update_inputs(head: Any, hidden: Tensor) -> Tensor:
    """What B multiplies, as (tokens, rank)."""
    return head.lora_A["default"](head.lora_dropout["default"](hidden)) * head.scaling["default"]
