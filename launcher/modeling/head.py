"""The head as the fused loss applies it: a linear layer, and perhaps a LoRA update of that."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKEN_UPDATE = "token_update"  # the parameter that LoRA adds to a few tokens' rows, as (tokens, width)


def base_linear(head: nn.Module | None) -> nn.Linear | None:
    """None where the model returns its logits itself."""
    layer = getattr(head, "base_layer", head)
    return layer if isinstance(layer, nn.Linear) else None


def update_weight(head: Any) -> Tensor | None:
    """Return B of the head's update, as (vocabulary, rank), or None if it has no update."""
    if hasattr(head, TOKEN_UPDATE):
        return token_columns(head)
    if not hasattr(head, "lora_B"):
        return None
    return head.lora_B["default"].weight


def update_inputs(head: Any, hidden: Tensor) -> Tensor:
    """Return what B multiplies, as (tokens, rank)."""
    if hasattr(head, TOKEN_UPDATE):
        return F.linear(hidden, getattr(head, TOKEN_UPDATE))
    return head.lora_A["default"](head.lora_dropout["default"](hidden)) * head.scaling["default"]


def token_columns(head: Any) -> Tensor:
    """Return the matrix of zeros and ones that spreads a value for each trained token over the vocabulary."""
    vocabulary = torch.arange(head.out_features, device=head.token_ids.device)
    return (vocabulary[:, None] == head.token_ids).to(getattr(head, TOKEN_UPDATE).dtype)
