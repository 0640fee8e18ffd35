"""The LoRA updates that peft's layers do not compute for us: the head, single tokens, experts and routers.

Nothing here imports peft or transformers.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.modeling.moe import FACTOR_A, FACTOR_B

TOKEN_UPDATE = "token_update"  # the parameter that LoRA adds to a few tokens' rows, as (tokens, width)


LINEAR_A, LINEAR_B = ".lora_A.default.weight", ".lora_B.default.weight"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A.default", ".lora_embedding_B.default"
ADAPTER_ENDINGS = (LINEAR_A, LINEAR_B, EMBEDDING_A, EMBEDDING_B, FACTOR_A, FACTOR_B, f".{TOKEN_UPDATE}")
# The names that an expert's matrices have in published files, where each is a layer of its own.
HALVES = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3"))}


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


def add_token_updates(ends: list[Any], token_ids: list[int]) -> None:
    """Give the frozen ends an update for those tokens. Changes the spec's network in place."""
    updates: dict[Tensor, nn.Parameter] = {}
    for end in ends:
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


def add_factors(
    network: nn.Module, name: str, config: LoraConfig, rank: int | None, scale: float | None
) -> None:
    """Give a parameter its two factors, with the config's rank and scale unless it has its own."""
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


def update_of(network: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """B @ A, in the layout of the parameter."""
    update = read(name + FACTOR_B) @ read(name + FACTOR_A)
    if getattr(network.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
        return update.mT
    return update


def read_for_peft(network: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Where peft takes (in, out) for (out, in), each of its factors is the other one of ours, transposed."""
    if getattr(network.get_submodule(name.rpartition(".")[0]), "peft_sees_transpose", False):
        for own, other in ((FACTOR_A, FACTOR_B), (FACTOR_B, FACTOR_A)):
            if name.endswith(own):
                return as_peft_factor(name, read(name.removesuffix(own) + other).mT)
    return as_peft_factor(name, read(name))


def as_peft_factor(name: str, factor: Tensor) -> Tensor:
    """peft keeps all experts' factors in one matrix: A expert by expert, and B rank by rank."""
    if factor.ndim != 3 or not name.endswith((FACTOR_A, FACTOR_B)):
        return factor
    if name.endswith(FACTOR_A):
        return factor.flatten(0, 1)
    return factor.permute(1, 2, 0).flatten(1)


def _updated_router(router: Any) -> dict[str, Tensor]:
    """Return the router's weight with its update added. The matrix is small."""
    update = getattr(router, f"weight{FACTOR_B}") @ getattr(router, f"weight{FACTOR_A}")
    return {"weight": router.weight + router.lora_scale * update}
