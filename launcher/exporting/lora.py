"""Exporting a LoRA run, either merged into its base or as a peft adapter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import peft
import torch
from peft.tuners.lora import Embedding, LoraLayer
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.config.schema import Config
from launcher.modeling.lora.inject import peft_config
from launcher.modeling.lora.targets import choose_saved
from launcher.modeling.lora.updates import (
    ADAPTER_ENDINGS,
    EMBEDDING_A,
    EMBEDDING_B,
    LINEAR_A,
    LINEAR_B,
    TOKEN_UPDATE,
    base_name,
)
from launcher.modeling.moe import FACTOR_A, FACTOR_B
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec, canonical_names, stored_buffers


def merged(
    network: nn.Module, read: Callable[[str], Tensor], config: LoraConfig
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of the base model, with each update added, under their names without LoRA."""
    for name, first in _merged_names(network).items():
        update = lora_update(network, name, read, config)
        yield base_name(name), read(first) if update is None else read(first) + update


def lora_update(
    network: nn.Module, name: str, read: Callable[[str], Tensor], config: LoraConfig
) -> Tensor | None:
    """Return what the adapters add to a parameter of the base model, or None if they leave it alone."""
    owner, _, own = name.rpartition(".")
    module: Any = network.get_submodule(owner)
    if name.endswith(".base_layer.weight"):
        layer = name.removesuffix(".base_layer.weight")
        wrapper: Any = network.get_submodule(layer)
        return _update(wrapper, layer, read) * wrapper.scaling["default"]
    if hasattr(module, own + FACTOR_A):
        update = read(name + FACTOR_B) @ read(name + FACTOR_A) * module.lora_scale
        return update.mT if getattr(module, "is_transposed", False) else update
    if own == "weight" and hasattr(module, TOKEN_UPDATE):
        rows = read(canonical_names(network)[f"{owner}.{TOKEN_UPDATE}"])
        update = torch.zeros(network.get_parameter(name).shape)
        return update.index_copy_(0, torch.tensor(config.token_ids), rows)
    return None


def is_tied_when_merged(spec: ModelSpec) -> bool:
    """Return True if the head is still tied to the embedding once the adapters are merged."""
    return f"{spec.plan.head}.weight" not in map(base_name, _merged_names(spec.network))


def adapter_of(spec: ModelSpec, config: Config) -> tuple[peft.LoraConfig, dict[str, str]]:
    """Return peft's config, and for each key of the adapter's file the name of our parameter or buffer."""
    source = ModelFolder(config.model)
    _check_fits_base(config, source)
    assert spec.hf_export
    network, published = spec.network, spec.hf_export.name
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}
    saved = choose_saved(network, config.lora)
    parameters = dict(network.named_parameters())
    bare = [name for name in parameters if name + FACTOR_A in parameters]  # of experts and routers
    more: dict[str, Any] = {}
    lora = config.lora
    own = {published(name): (layer.r["default"], layer.scaling["default"]) for name, layer in layers.items()}
    for name in bare:
        owner: Any = network.get_submodule(name.rpartition(".")[0])
        own[published(name)] = network.get_parameter(name + FACTOR_A).shape[-2], owner.lora_scale
    if bare:
        more = {"target_parameters": list(map(published, bare))}
        lora = replace(lora, dropout=0.0)  # peft refuses dropout beside such parameters
    # An embedding that differs from the base's is stored whole, so it needs no trainable tokens.
    ends = [name.rpartition(".")[0] for name in parameters if name.endswith(f".{TOKEN_UPDATE}")]
    ends = [end for end in ends if not _differs_from_base(spec, f"{end}.weight")]
    if ends:
        more["trainable_token_indices"] = {published(end): lora.token_ids for end in ends}
    settings = peft_config(
        lora,
        {published(name): layer.get_base_layer() for name, layer in layers.items()},
        own,
        modules_to_save=[published(name) for name in saved] or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=source.name,
        revision=source.repository.commit,
        **more,
    )
    names = {
        name: first
        for name, first in canonical_names(network).items()
        if network.get_parameter(name).requires_grad or _differs_from_base(spec, name)
    }
    names = {name: first for name, first in names.items() if not name.endswith(f".{TOKEN_UPDATE}")}
    names |= {f"{end}.token_adapter.trainable_tokens_delta": f"{end}.{TOKEN_UPDATE}" for end in ends}
    inside_saved = tuple(f"{name}." for name in saved)
    names |= {name: name for name in stored_buffers(network) if name.startswith(inside_saved)}
    keys = {f"base_model.model.{published(_peft_name(name, bare))}": names[name] for name in names}
    return settings, keys


def _check_fits_base(config: Config, source: ModelFolder) -> None:
    """Refuse to export an adapter that would not give the run's model when peft loads it on its base."""
    changed = [key for key in config.model.overrides if "drop" not in key]  # dropout only affects training
    if changed or config.model.rope_theta or config.model.rope_scaling:
        raise UsageError(
            "An adapter cannot carry this run's changes to the model's config; export it merged."
        )
    if source.adapter and config.lora.save_base:
        raise UsageError(
            f"This run's adapters fit {config.model.path} with its own adapter merged, and not the base of "
            "that; export it merged."
        )
    if config.train.init_from and config.lora.save_base:
        raise UsageError(
            f"This run's adapters fit the model of {config.train.init_from}, and not {config.model.path}; "
            "export it merged."
        )


def read_adapter(network: nn.Module, name: str, read: Callable[[str], Tensor], config: LoraConfig) -> Tensor:
    """Return a tensor of the adapter's file. peft stores the trained tokens' rows, and not their update."""
    owner, _, own = name.rpartition(".")
    if own == TOKEN_UPDATE:
        return read(canonical_names(network)[f"{owner}.weight"])[config.token_ids] + read(name)
    module = network.get_submodule(owner)
    if name.endswith((FACTOR_A, FACTOR_B)):
        return _peft_factor(module, name, read)
    update = lora_update(network, name, read, config) if hasattr(module, TOKEN_UPDATE) else None
    return read(name) if update is None else read(name) + update


def _peft_factor(module: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Return a LoRA factor of experts or of a router, in the layout of peft's files."""
    is_a = name.endswith(FACTOR_A)
    if getattr(module, "peft_sees_transpose", False):  # then each of its factors is our other one, transposed
        factor = read(name[: -len(FACTOR_A)] + (FACTOR_B if is_a else FACTOR_A)).mT
    else:
        factor = read(name)
    if factor.ndim != 3:
        return factor
    # peft keeps all experts' factors in one matrix: A expert by expert, and B rank by rank.
    return factor.flatten(0, 1) if is_a else factor.permute(1, 2, 0).flatten(1)


def _differs_from_base(spec: ModelSpec, name: str) -> bool:
    """Return True if a frozen parameter has more rows than the base's, or came from an earlier adapter."""
    return spec.has_added_rows(name) or bool(spec.adapter and base_name(name) in spec.adapter.replaced)


def _peft_name(name: str, bare: list[str]) -> str:
    if not name.endswith((FACTOR_A, FACTOR_B)):
        return name.replace(".default", "")
    parameter, _, factor = name.rpartition("_lora_")
    owner = parameter.rpartition(".")[0]
    # peft wraps a module once for each of its parameters, with the last outermost.
    siblings = [other for other in bare if other.rpartition(".")[0] == owner]
    depth = len(siblings) - 1 - siblings.index(parameter)
    return f"{owner}{'.base_layer' * depth}.lora_{factor}.weight"


def _merged_names(network: nn.Module) -> dict[str, str]:
    """Map each parameter of the merged model to its stored name. An update unties tied weights."""
    return {
        name: first
        for name, first in canonical_names(network).items()
        if not name.endswith(ADAPTER_ENDINGS) and (name == first or ".base_layer." in name + first)
    }


def _update(layer: nn.Module, name: str, read: Callable[[str], Tensor]) -> Tensor:
    if isinstance(layer, Embedding):
        return (read(name + EMBEDDING_B) @ read(name + EMBEDDING_A)).T
    update = read(name + LINEAR_B) @ read(name + LINEAR_A)
    if isinstance(layer.base_layer, nn.Linear):
        return update
    return update.T  # GPT-2 stores (in, out)
