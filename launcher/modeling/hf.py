"""The spec of one of transformers' causal language models."""

import copy
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.modeling import hf_forward
from launcher.modeling.experts import is_stack
from launcher.modeling.hf_config import published_config
from launcher.modeling.hf_llama4 import route_llama4_experts
from launcher.modeling.hf_probe import find_own_mixing
from launcher.modeling.hf_scans import scanning_layer
from launcher.modeling.pretrained import Pretrained, Rename
from launcher.modeling.seeded_init import SeededInit
from launcher.modeling.source import ModelFolder, rope_settings
from launcher.modeling.spec import ModelSpec, Publication, Weights, find_blocks, stored_buffers, with_mixture
from launcher.parallel.plan import ParallelPlan, find


def hf_spec(config: Config, vocab_size: int) -> ModelSpec:
    source, seq_len = ModelFolder(config.model), config.train.seq_len
    settings = source.config(vocab_size)
    _check_architecture(settings, config.model.trust_remote_code)
    _check_length(settings, seq_len)

    def construct(settings: Any, attention: str | None) -> nn.Module:
        options = {"attn_implementation": attention, "trust_remote_code": config.model.trust_remote_code}
        return AutoModelForCausalLM.from_config(copy.deepcopy(settings), dtype=torch.float32, **options)

    own_mixing = find_own_mixing(settings, construct)
    with source.explained():
        seeded_init = SeededInit(
            partial(construct, settings, None if own_mixing else hf_forward.ATTENTION), config.seed
        )
    network: Any = seeded_init.network
    _use_our_experts(network)
    route_llama4_experts(network)
    weights: Weights = seeded_init
    if config.model.pretrained:
        weights = _pretrained(source, network)

    names = {module: name for name, module in network.named_modules()}
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UsageError(f"The {settings.model_type} model is not supported: its head is not one Linear.")
    plan = ParallelPlan(find_blocks(network), names[network.get_input_embeddings()], names[head])
    forward = hf_forward.hidden_states_by_own_attention
    if not own_mixing:
        forward = hf_forward.hidden_states
        hf_forward.route_through_layout(network)

    heads = getattr(settings, "num_attention_heads", 0)
    head_dim = getattr(settings, "head_dim", None) or settings.hidden_size // max(1, heads)
    published = published_config(source, settings, seq_len) | {"architectures": [type(network).__name__]}
    scale, softcap = hf_forward.logit_treatment(settings)
    spec = ModelSpec(
        network,
        plan,
        weights,
        width=head.in_features,
        attention_width=_attention_layers(settings) * heads * head_dim,
        experts_per_token=getattr(settings, "num_experts_per_tok", None),
        forward=forward,
        logit_scale=scale,
        logit_softcap=softcap,
        own_mixing=own_mixing,
        scanning_layer=scanning_layer(network),
        identity=source.identity(),
        publication=Publication(published, tensors=partial(_as_published, network)),
    )
    if network.config._experts_implementation == hf_forward.EXPERTS:
        spec = with_mixture(spec, _active_experts(settings), settings)
    if not own_mixing:
        spec = replace(spec, plan=_with_tensor_plan(spec.plan, network))
    return spec


def _attention_layers(settings: Any) -> int:
    kinds = getattr(settings, "layer_types", None) or ()
    return settings.num_hidden_layers - sum(k in ("linear_attention", "conv", "mlp", "moe") for k in kinds)


def _active_experts(settings: Any) -> int:
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")
    return next(count for key in keys if type(count := getattr(settings, key, None)) is int)


def _check_architecture(settings: Any, trust_remote_code: bool) -> None:
    name = f"The {settings.model_type} model"
    remote = trust_remote_code and "AutoModelForCausalLM" in getattr(settings, "auto_map", ())
    causal = remote or type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING
    both_ways = any(
        getattr(settings, key, False) for key in ("is_encoder_decoder", "use_bidirectional_attention")
    )
    if not causal or both_ways or not getattr(settings, "is_causal", True):
        raise UsageError(f"{name} is not a causal language model; set model.path to one.")
    if settings.get_text_config() is not settings:
        raise UsageError(f"{name} is multimodal; save its language model alone, and name that folder.")


def _use_our_experts(network: Any) -> None:
    """Ours can be spread over ranks, and balanced by a loss that does not depend on the mesh."""
    stacks = [module for module in network.modules() if is_stack(module)]
    if stacks and not any(stack.has_post_expert_norm for stack in stacks):
        network.set_experts_implementation(hf_forward.EXPERTS)
    if getattr(network.config, "output_router_logits", False):
        network.config.output_router_logits = False


def _check_length(settings: Any, seq_len: int) -> None:
    name, ropes = f"The {settings.model_type} model", rope_settings(settings)
    longest = getattr(settings, "max_position_embeddings", None) or seq_len
    if not ropes and 0 < longest < seq_len:
        raise UsageError(f"{name} has {longest} positions; set train.seq_len={longest} or less.")
    for rope in ropes.values():
        kind = rope.get("rope_type", "default")
        steady = longest
        if kind == "longrope":
            steady = rope.get("original_max_position_embeddings", longest)
        if (kind == "longrope" or "dynamic" in kind) and steady < seq_len:
            raise UsageError(
                f"{name} has {kind} RoPE, which changes with the longest document that a rank holds beyond "
                f"{steady} tokens; set train.seq_len={steady} or less, or another model.rope_scaling."
            )


def _with_tensor_plan(plan: ParallelPlan, network: Any) -> ParallelPlan:
    """The model's own plan, if it splits every matrix of every block by plain columns and rows."""
    settings, blocks = network.config, plan.blocks_of(network)
    stated = getattr(settings, "base_model_tp_plan", None) or {}
    styles = {key.partition(".*.")[2]: style for key, style in stated.items() if ".*." in key}
    mixtures = tuple({name.removeprefix(f"{plan.blocks}.").partition(".")[2] for name in plan.tokenwise})
    routed = {p for name in plan.tokenwise for p in network.get_submodule(name).parameters()}
    dense = {
        name
        for block in blocks
        for name, part in block.named_modules()
        if routed.isdisjoint(part.parameters())
    }
    styles = {name: style for name, style in styles.items() if name in dense or not name.startswith(mixtures)}
    splits = {name: style for name, style in styles.items() if style in ("colwise", "rowwise")}
    norms = {name for name, style in styles.items() if style == "replicated_with_grad_allreduce"}
    layers = {name.partition(".")[0] for name in splits}

    def is_covered(block: nn.Module) -> bool:
        owners = {name.rpartition(".")[0]: p for name, p in block.named_parameters() if p not in routed}
        others = {name: p for name, p in owners.items() if name not in splits}
        return all(name in owners or name.startswith(mixtures) for name in splits) and all(
            p.ndim == 1 and (name in norms or name.partition(".")[0] not in layers)
            for name, p in others.items()
        )

    tables = sum(isinstance(module, nn.Embedding) for module in network.modules())
    if not splits or styles.keys() - splits.keys() - norms or tables > 1 or not all(map(is_covered, blocks)):
        return plan
    units = {"KV heads": getattr(settings, "num_key_value_heads", None) or settings.num_attention_heads}
    for name in (name for name, style in splits.items() if style == "rowwise"):
        units[f"inputs of {name}"] = next(filter(None, (find(b, name) for b in blocks))).in_features
    return replace(plan, tensor=splits, tensor_units=units)


def _pretrained(source: ModelFolder, network: nn.Module) -> Pretrained:
    weights = Pretrained(source, network, _renamer(network))
    for name, buffer in stored_buffers(network).items():  # such as a router's bias
        if name in weights.tensors:
            buffer.copy_(weights(name, ()))
    return weights


def _renamer(network: Any) -> Rename:
    """transformers' own table of the names that a model's weights have had."""
    table = get_model_conversion_mapping(network)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    present, prefix = network.state_dict(), network.base_model_prefix

    def rename(key: str) -> tuple[str, tuple[int, int] | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, present)
        if name not in present:
            return key, None
        if pattern is None:
            return name, None
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            raise UsageError(
                f"transformers rearranges {key} as it loads it, which cannot be done by slices; load the "
                "model once, and save it with save_pretrained(folder, save_original_format=False)."
            )
        return name, (int(re.findall(r"\.(\d+)\.", key)[-1]), converter.source_patterns.index(pattern))

    return rename


def _as_published(network: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Under the names that `save_pretrained` gives, which are those that other programs read."""
    return loading.revert_weight_conversion(network, {name: tensor})
