"""The LoRA updates that peft's layers do not compute for us: the head, single tokens, experts and routers.

Nothing here imports peft or transformers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.modeling.moe import FACTOR_A, FACTOR_B
from launcher.parallel.tensor import as_plain

TOKEN_UPDATE = "token_update"  # the parameter that LoRA adds to a few tokens' rows, as (tokens, width)
LINEAR_A, LINEAR_B = ".lora_A.default.weight", ".lora_B.default.weight"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A.default", ".lora_embedding_B.default"
ADAPTER_ENDINGS = (LINEAR_A, LINEAR_B, EMBEDDING_A, EMBEDDING_B, FACTOR_A, FACTOR_B, f".{TOKEN_UPDATE}")
# The names of a fused parameter's halves in published files, where each is a layer of its own.
HALVES = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3"))}


def base_name(name: str) -> str:
    """Return a parameter's name in the model without LoRA."""
    return name.replace(".base_layer.", ".")


def base_linear(head: nn.Module | None) -> nn.Linear | None:
    """Return the head's Linear, from beneath any LoRA layer, or None if the model returns logits itself."""
    layer = getattr(head, "base_layer", head)
    return layer if isinstance(layer, nn.Linear) else None


def update_weight(head: Any) -> Tensor | None:
    """Return the factor B of the head's LoRA update, as (vocabulary, rank), or None if it has no update."""
    if hasattr(head, TOKEN_UPDATE):
        return token_columns(head)
    if not hasattr(head, "lora_B"):
        return None
    return head.lora_B["default"].weight


def update_inputs(head: Any, hidden: Tensor) -> Tensor:
    """Return the input of the factor B in the head's LoRA update, as (tokens, rank)."""
    if hasattr(head, TOKEN_UPDATE):
        return F.linear(hidden, as_plain(getattr(head, TOKEN_UPDATE)))
    inputs = head.lora_dropout["default"](hidden)
    return F.linear(inputs, as_plain(head.lora_A["default"].weight)) * head.scaling["default"]


def token_columns(head: Any) -> Tensor:
    """Return the one-hot matrix of the trained tokens, as (vocabulary, trained tokens)."""
    vocabulary = torch.arange(head.out_features, device=head.token_ids.device)
    return (vocabulary[:, None] == head.token_ids).to(getattr(head, TOKEN_UPDATE).dtype)


def add_token_updates(ends: list[Any], token_ids: list[int]) -> None:
    """Make those tokens' rows trainable in the embedding and the head, like peft's trainable tokens.

    The update is a small parameter of each module in `ends`. Tied modules share it.
    """
    updates: dict[Tensor, nn.Parameter] = {}
    for end in ends:
        size, width = end.weight.shape
        if max(token_ids) >= size:
            raise UsageError(f"lora.token_ids has {max(token_ids)}, and the model has {size:,} tokens.")
        update = nn.Parameter(torch.empty(len(token_ids), width, device="meta"))
        end.register_parameter(TOKEN_UPDATE, updates.setdefault(end.weight, update))
        end.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        end.register_forward_hook(_update_embeddings if isinstance(end, nn.Embedding) else _update_logits)


def _update_embeddings(embedding: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    chosen = (args[0].unsqueeze(-1) == embedding.token_ids).float()
    update = (
        chosen @ as_plain(getattr(embedding, TOKEN_UPDATE)).float() * getattr(embedding, "embed_scale", 1.0)
    )
    return output + update.to(output.dtype)


def _update_logits(head: Any, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return logits + args[0] @ getattr(head, TOKEN_UPDATE).T @ token_columns(head).T


def add_factors(
    network: nn.Module, name: str, config: LoraConfig, rank: int | None, scale: float | None
) -> None:
    """Add LoRA factors to a parameter of experts or of a router. `rank` and `scale` override the config.

    The update is peft's, but its wrapper would rebuild every expert's matrix in each pass. Here the factors
    are parameters of the module, (experts, rank, in) and (experts, out, rank), so they are sharded with it.
    """
    assert config.rank
    owner, _, own = name.rpartition(".")
    module: Any = network.get_submodule(owner)
    *experts, outputs, inputs = network.get_parameter(name).shape
    if getattr(module, "is_transposed", False):
        outputs, inputs = inputs, outputs
    rank = rank or config.rank * len(HALVES.get(own, [own]))  # as if each half had its own
    module.register_parameter(own + FACTOR_A, nn.Parameter(torch.empty(*experts, rank, inputs)))
    module.register_parameter(own + FACTOR_B, nn.Parameter(torch.empty(*experts, outputs, rank)))
    module.lora_scale = scale or config.scale
    if not experts:
        compat.substitute_parameters(module, _updated_router)


def _updated_router(router: Any) -> dict[str, Tensor]:
    """Return the router's weight with its update added. The matrix is small."""
    update = getattr(router, f"weight{FACTOR_B}") @ getattr(router, f"weight{FACTOR_A}")
    return {"weight": router.weight + router.lora_scale * update}
