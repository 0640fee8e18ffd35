"""Training a few tokens' rows of the embedding and the head beside LoRA, as peft's trainable tokens do.

The rows' update is a small parameter of each of the two modules. Where they are tied, they share it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.modeling.head import TOKEN_UPDATE, token_columns
from launcher.modeling.lora_targets import takes_lora
from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find


def frozen_ends(spec: ModelSpec) -> list[Any]:
    """Return the embedding and the output head, where they are frozen and LoRA can update single rows."""
    ends = [module for name in (spec.plan.embedding, spec.plan.head) if (module := find(spec.network, name))]
    frozen = [end for end in ends if takes_lora(end) and not end.weight.requires_grad]
    is_tied = len(ends) == 2 and ends[0].weight is ends[1].weight
    return [] if is_tied and len(frozen) < 2 else frozen


def add_token_updates(spec: ModelSpec, token_ids: list[int]) -> None:
    """Give the frozen ends an update for those tokens. Changes the spec's network in place."""
    updates: dict[Tensor, nn.Parameter] = {}
    for end in frozen_ends(spec):
        size, width = end.weight.shape
        if max(token_ids) >= size:
            raise UsageError(f"lora.token_ids has {max(token_ids)}, and the model has {size:,} tokens.")
        update = updates.setdefault(
            end.weight, nn.Parameter(torch.empty(len(token_ids), width, device="meta"))
        )
        end.register_parameter(TOKEN_UPDATE, update)
        end.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        end.register_forward_hook(_update_embeddings if isinstance(end, nn.Embedding) else _update_logits)


def _update_embeddings(embedding: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    chosen = (args[0].unsqueeze(-1) == embedding.token_ids).float()
    update = chosen @ getattr(embedding, TOKEN_UPDATE).float() * getattr(embedding, "embed_scale", 1.0)
    return output + update.to(output.dtype)


def _update_logits(head: Any, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return logits + args[0] @ getattr(head, TOKEN_UPDATE).T @ token_columns(head).T
