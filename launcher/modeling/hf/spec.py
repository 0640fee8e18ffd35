"""The spec of one of transformers' causal language models."""

import copy
import math
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.modeling.hf import forward as hf_forward
from launcher.modeling.hf.config import published_config
from launcher.modeling.hf.loading import Multimodal, as_published, kept_in_fp32, renamer
from launcher.modeling.hf.parallel import cut_stage, run_stage, with_tensor_plan
from launcher.modeling.hf.probe import find_capabilities, hf_plan
from launcher.modeling.hf.scans import scanning_layer
from launcher.modeling.init import LazyPages, SeededInit
from launcher.modeling.pretrained import Leftovers, Pretrained
from launcher.modeling.source import (
    ModelFolder,
    is_multimodal,
    language_config,
    layer_configs,
    position_limits,
)
from launcher.modeling.spec import (
    HFExportSpec,
    LocalAttention,
    ModelSpec,
    Weights,
    stored_buffers,
    with_moe,
)


def hf_spec(config: Config, vocab_size: int) -> ModelSpec:
    """Return the spec of the transformers model at `model.path`."""
    source, seq_len = ModelFolder(config.model), config.train.seq_len
    full_config = source.config(vocab_size)
    settings = language_config(full_config)
    _check_architecture(settings, config.model.trust_remote_code)
    multimodal = None
    if is_multimodal(full_config):
        multimodal = Multimodal(source, full_config)
        settings.tie_word_embeddings = multimodal.ties_embeddings()
    _check_length(settings, seq_len)

    def construct(settings: Any, attention: str | None) -> nn.Module:
        options = {"attn_implementation": attention, **source.code_options(settings)}
        with LazyPages():
            return AutoModelForCausalLM.from_config(copy.deepcopy(settings), dtype=torch.float32, **options)

    capabilities = find_capabilities(full_config, construct, multimodal, config)
    no_packing_reason = capabilities.no_packing_reason
    implementation = None if no_packing_reason else hf_forward.ATTENTION
    with source.explained():
        seeded_init = SeededInit(partial(construct, settings, implementation), config.seed)
    network: Any = seeded_init.network
    hf_forward.use_our_experts(network)
    published = published_config(source, settings, seq_len) | {"architectures": [type(network).__name__]}
    hf_export = HFExportSpec(
        published, tensors=partial(as_published, network), kept_in_fp32=kept_in_fp32(network)
    )
    plan, adapter = hf_plan(network), None
    weights: Weights = seeded_init
    buffers: dict[str, Tensor] = {}
    if config.model.pretrained:
        rename, leftovers = renamer(network), Leftovers(source, network)
        if multimodal:
            rename, leftovers = multimodal.renamer(network), multimodal.leftovers(network)
            hf_export = multimodal.hf_export(network, published)
        weights = pretrained = Pretrained(source, network, plan, rename, leftovers, config.lora)
        buffers = pretrained.read_buffers(stored_buffers(network))  # such as a router's bias
        for name, value in buffers.items():
            network.get_buffer(name).copy_(value)
        hf_export = replace(hf_export, passed_on=pretrained.passed_on)
        adapter = pretrained.continued_adapter

    forward = hf_forward.hidden_states_by_own_attention
    if not no_packing_reason:
        forward = hf_forward.hidden_states
        hf_forward.route_through_layout(network)

    attention = _attention_layers(settings)
    scale, softcap = hf_forward.logit_treatment(settings)
    spec = ModelSpec(
        network,
        plan,
        weights,
        width=network.get_output_embeddings().in_features,
        attention_width=sum(layer.width for layer in attention),
        local_attention=[layer for layer in attention if layer.window or layer.chunk],
        experts_per_token=getattr(settings, "num_experts_per_tok", None),
        forward=partial(run_stage, forward),
        logit_scale=scale,
        logit_softcap=softcap,
        no_packing_reason=no_packing_reason,
        longest_sequence=position_limits(settings, seq_len).get("", math.inf),
        scanning_layer=scanning_layer(network),
        fp32_residual=any(getattr(block, "residual_in_fp32", False) for block in plan.blocks_of(network)),
        source=source.identity(),
        hf_export=hf_export,
        published_buffers=buffers,
        adapter=adapter,
        drawn=seeded_init.groups if weights is seeded_init else (),
    )
    if network.config._experts_implementation == hf_forward.EXPERTS:
        spec = with_moe(spec, _active_experts(settings), settings)
    plan = replace(spec.plan, stage_obstacle=capabilities.stage_obstacle)
    if not capabilities.stage_obstacle:
        plan = replace(plan, stage=partial(cut_stage, plan, capabilities.ends))
    if not no_packing_reason and capabilities.splits_exactly:
        plan = with_tensor_plan(plan, network)
    return replace(spec, plan=plan)


def _attention_layers(settings: Any) -> list[LocalAttention]:
    """Return the width of each attention layer, with its sliding window or its chunk if it has one."""
    kinds, layers = getattr(settings, "layer_types", None) or (), []
    for layer, kind in zip_longest(layer_configs(settings), kinds):
        heads = getattr(layer, "num_attention_heads", 0)
        if not heads or kind in ("linear_attention", "conv", "mlp", "moe"):
            continue
        width = heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
        window = getattr(layer, "sliding_window", None) if kind in (None, "sliding_attention") else None
        chunk = getattr(layer, "attention_chunk_size", None) if kind == "chunked_attention" else None
        layers.append(LocalAttention(width, window, chunk))
    return layers


def _active_experts(settings: Any) -> int:
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")
    return next(count for key in keys if type(count := getattr(settings, key, None)) is int)


def _check_architecture(settings: Any, trust_remote_code: bool) -> None:
    name = f"The {settings.model_type} model"
    remote = trust_remote_code and "AutoModelForCausalLM" in getattr(settings, "auto_map", ())
    causal = remote or type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING
    both_ways = getattr(settings, "is_encoder_decoder", False)
    both_ways |= getattr(settings, "use_bidirectional_attention", None) not in (None, False, "vision")
    if not causal or both_ways or not getattr(settings, "is_causal", True):
        raise UsageError(f"{name} is not a causal language model; set model.path to one.")
    if settings.get_text_config() is not settings:
        raise UsageError(f"{name} holds several models; save its language model alone, and name that folder.")


def _check_length(settings: Any, seq_len: int) -> None:
    name = f"The {settings.model_type} model"
    for kind, limit in position_limits(settings, seq_len).items():
        if limit < seq_len and not kind:
            raise UsageError(f"{name} has {limit} positions; set train.seq_len={limit} or less.")
        if limit < seq_len:
            raise UsageError(
                f"{name} has {kind} RoPE, which changes with the longest document that a rank holds beyond "
                f"{limit} tokens; set train.seq_len={limit} or less, or another model.rope_scaling."
            )
