"""Pipeline and tensor parallelism for transformers' models.

A pipeline stage runs the model's own forward pass, which makes the rotary tables and picks each block's
arguments. Modules of earlier stages are replaced by one that returns the stage's input, and those of later
stages by one that records what reaches it.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from launcher.modeling.source import layer_configs
from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan, StandIn, find
from launcher.parallel.tensor import divide_heads, shares

Forward = Callable[[nn.Module, Tensor, Layout], Tensor]

# transformers gathers the output of a fused projection, and has every rank attend with every head.
_FUSED, _LATENT, _NORM = "colwise_gather_output", "mla_kv_a_proj", "replicated_with_grad_allreduce"
_SPLITS: dict[str, Literal["colwise", "rowwise"]] = {
    "colwise": "colwise",
    "rowwise": "rowwise",
    _FUSED: "colwise",
    "rowwise_split_input": "rowwise",
}
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class Ends:
    """The modules with weights outside the blocks, by whether they run before or after the blocks."""

    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    outputs: int = 0  # the length of the tuple that a block returns, if it returns one


@dataclass
class _Relay:
    """Holds a stage's input and output while its forward pass runs."""

    is_first: bool
    is_last: bool
    received: Any = None
    to_send: Any = None


class _Absent(StandIn):
    """Stands in for a module that belongs to another stage."""

    def __init__(self, module: nn.Module, relay: _Relay, is_earlier: bool, outputs: int = 0) -> None:
        super().__init__()
        for key, value in vars(module).items():  # the loop over the blocks may ask one for its type
            if isinstance(value, str | int) and not key.startswith("_"):
                setattr(self, key, value)
        self.relay, self.is_earlier, self.outputs = relay, is_earlier, outputs

    @property
    def weight(self) -> Tensor:
        """The stage's input, for models that ask their embedding's weight for its device."""
        return self.relay.received

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.relay.received
        if not self.is_earlier:
            hidden = args[0] if args else kwargs["hidden_states"]
            if self.relay.to_send is None:
                self.relay.to_send = hidden
        if self.outputs:
            return hidden, *[None] * (self.outputs - 1)
        return hidden


def cut_stage(
    plan: ParallelPlan, ends: Ends, network: nn.Module, blocks: range, first: bool, last: bool
) -> nn.Module:
    """Return a copy of the network with stand-ins for the modules of other pipeline stages."""
    assert plan.blocks and plan.head
    relay = _Relay(first, last)
    absent = {}
    for index, (name, block) in enumerate(network.get_submodule(plan.blocks).named_children()):
        if index not in blocks:
            absent[f"{plan.blocks}.{name}"] = _Absent(block, relay, index < blocks.start, ends.outputs)
    if not first:
        absent |= {name: _Absent(network.get_submodule(name), relay, True) for name in ends.before}
    if not last:
        later = (*ends.after, plan.head)
        absent |= {name: _Absent(network.get_submodule(name), relay, False) for name in later}
    copies: dict[int, Any] = {id(buffer): buffer for buffer in network.buffers()}
    copies |= {id(network.get_submodule(name)): stand_in for name, stand_in in absent.items()}
    stage: Any = copy.deepcopy(network, copies)
    stage.pipeline_relay = relay
    return stage


def run_stage(forward: Forward, network: nn.Module, inputs: Tensor, layout: Layout) -> Tensor:
    """Run `forward` on a stage, or on the whole model. Stages after the first take hidden states."""
    relay = getattr(network, "pipeline_relay", None)
    if relay is None:
        return forward(network, inputs, layout)
    relay.received, tokens = inputs, inputs
    if not relay.is_first:
        tokens = torch.zeros_like(layout.positions)
    try:
        output = forward(network, tokens, layout)
        return output if relay.is_last else relay.to_send
    finally:
        relay.received = relay.to_send = None


def find_ends(plan: ParallelPlan, network: nn.Module, run: Callable[[], object]) -> Ends:
    """Find the modules that run before and after the blocks, by watching the calls that `run` makes."""
    blocks, outputs = plan.blocks_of(network), [0]
    inside = {module for block in blocks for module in block.modules()}
    called: list[str | None] = []

    def note(name: str | None, module: nn.Module, args: Any, output: Any) -> None:
        called.append(name)
        if name is None and isinstance(output, tuple):
            outputs.append(len(output))

    hooks = [block.register_forward_hook(partial(note, None)) for block in blocks]
    for name, module in network.named_modules():
        if module not in inside and list(module.parameters(recurse=False)):
            hooks.append(module.register_forward_hook(partial(note, name)))
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    start = called.index(None)
    return Ends(list(filter(None, called[:start])), list(filter(None, called[start:])), max(outputs))


def with_tensor_plan(plan: ParallelPlan, network: Any) -> ParallelPlan:
    """Return the plan with the config's `base_model_tp_plan`, if that covers every matrix of every block."""
    settings, modules = network.config, _dense_modules(plan, network)
    stated = getattr(settings, "base_model_tp_plan", None) or {}
    styles = {key.partition(".*.")[2]: style for key, style in stated.items() if ".*." in key}
    styles = {name: style for name, style in styles.items() if name in modules}
    splits = {name: _SPLITS[style] for name, style in styles.items() if style in _SPLITS}
    layers = {_layer(name) for name in splits}
    latent = {_layer(name) for name, style in styles.items() if style == _LATENT}
    fused = {name: _parts(name, modules, splits) for name, style in styles.items() if style == _FUSED}

    def is_covered(name: str, module: nn.Module) -> bool:
        own = list(module.parameters(recurse=False))
        if name in splits:
            return isinstance(module, nn.Linear)
        if not own or _layer(name) in latent:
            return True
        is_outside = name.partition(".")[0] not in {layer.partition(".")[0] for layer in layers}
        return all(p.ndim == 1 for p in own) and (is_outside or styles.get(name) == _NORM)

    tables = sum(isinstance(module, nn.Embedding) for module in network.modules())
    is_known = set(styles.values()) <= {*_SPLITS, _LATENT, _NORM} and all(fused.values())
    if not splits or not is_known or tables > 1 or not all(is_covered(*item) for item in modules.items()):
        return plan
    units = {"KV heads": math.gcd(*map(_kv_heads, layer_configs(settings)))}
    for name in (name for name, style in splits.items() if style == "rowwise"):
        units[f"inputs of {name}"] = modules[name].in_features
    linears = (name for name, module in modules.items() if isinstance(module, nn.Linear))
    unsharded = tuple(name for name in linears if _layer(name) in latent and name not in splits)
    return replace(
        plan,
        tensor=splits,
        tensor_units=units,
        tensor_fused=fused,
        tensor_whole=unsharded,
        divide_heads=_divide_heads,
    )


def halve_layers(plan: ParallelPlan, network: nn.Module) -> None:
    """Simulate tensor parallelism on two ranks: each split layer adds up the outputs of its two halves."""
    for block in plan.blocks_of(network):
        halves = [_half(plan, block, rank) for rank in (0, 1)]
        for layer in {_layer(name) for name in plan.tensor or () if find(block, name)}:
            block.set_submodule(layer, _Sum([half.get_submodule(layer) for half in halves]))


def _dense_modules(plan: ParallelPlan, network: nn.Module) -> dict[str, Any]:
    """Return the blocks' modules by their names in a block, except MoE layers, which are not split."""
    routed = {module for name in plan.tokenwise for module in network.get_submodule(name).modules()}
    return {
        name: module
        for block in plan.blocks_of(network)
        for name, module in block.named_modules()
        if module not in routed
    }


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _kv_heads(settings: Any) -> int:
    return getattr(settings, "num_key_value_heads", None) or settings.num_attention_heads


def _parts(name: str, modules: dict[str, Any], splits: dict[str, Any]) -> tuple[int, ...]:
    """Return the widths of a fused projection's parts: gate and up, or q, k and v. Empty if neither fits."""
    siblings = [other for other in splits if _layer(other) == _layer(name) and other != name]
    if len(siblings) != 1:
        return ()
    width, inner = modules[name].weight.shape[0], modules[siblings[0]].weight.shape[1]
    if not hasattr(modules[_layer(name)], "head_dim"):
        return (inner, inner) if width == 2 * inner else ()
    return inner, (width - inner) // 2, (width - inner) // 2


def _divide_heads(layer: Any, degree: int) -> None:
    holders = [layer]
    if hasattr(layer, "config"):  # which all layers share
        layer.config = copy.copy(layer.config)
        holders.append(layer.config)
    for holder in holders:
        for key in _HEAD_COUNTS:
            if type(vars(holder).get(key)) is int:
                vars(holder)[key] //= degree


def _half(plan: ParallelPlan, block: nn.Module, rank: int) -> nn.Module:
    """Return a copy of the block with the weights that one of two tensor-parallel ranks would hold."""
    half = copy.deepcopy(block)
    for name, style in (plan.tensor or {}).items():
        linear = find(half, name)
        if linear is None:
            continue
        for key, weight in linear.named_parameters():
            if style == "colwise":
                parts = (plan.tensor_fused or {}).get(name, (len(weight),))
                weight.data = weight[[row for share in shares(parts, rank, 2) for row in share]]
            elif key == "weight":
                weight.data = weight.chunk(2, dim=1)[rank]
            else:
                weight.data = weight / 2
    divide_heads(half, plan, 2)
    return half


class _Sum(nn.Module):
    def __init__(self, halves: list[nn.Module]) -> None:
        super().__init__()
        self.halves = nn.ModuleList(halves)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, second = (half(*args, **kwargs) for half in self.halves)
        if isinstance(first, Tensor):
            return first + second
        return first[0] + second[0], *first[1:]
