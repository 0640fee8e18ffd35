"""Pipeline stages of a transformers model.

A stage runs the model's own forward pass, which makes the rotary tables and picks each block's arguments.
Modules of earlier stages are replaced by one that gives what the stage received, and those of later stages
by one that notes what reaches it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan, StandIn

Forward = Callable[[nn.Module, Tensor, Layout], Tensor]


@dataclass(frozen=True)
class Ends:
    """The modules with weights outside the blocks, by whether they run before or after those."""

    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    outputs: int = 0  # the length of the tuple that a block returns, if it returns one


@dataclass
class _Relay:
    is_first: bool
    is_last: bool
    received: Any = None
    to_send: Any = None


class _Absent(StandIn):
    def __init__(self, module: nn.Module, relay: _Relay, is_earlier: bool, outputs: int = 0) -> None:
        super().__init__()
        for key, value in vars(module).items():  # the loop over the blocks may ask one for its type
            if isinstance(value, str | int) and not key.startswith("_"):
                setattr(self, key, value)
        self.relay, self.is_earlier, self.outputs = relay, is_earlier, outputs

    @property
    def weight(self) -> Tensor:
        """Some models ask their embedding for its device."""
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
    assert plan.blocks and plan.head
    relay = _Relay(first, last)
    absent = {}
    for index, (name, block) in enumerate(network.get_submodule(plan.blocks).named_children()):
        if index not in blocks:
            absent[f"{plan.blocks}.{name}"] = _Absent(block, relay, index < blocks.start, ends.outputs)
    if not first:
        absent |= {name: _Absent(network.get_submodule(name), relay, True) for name in ends.before}
    if not last:
        absent |= {
            name: _Absent(network.get_submodule(name), relay, False) for name in (*ends.after, plan.head)
        }
    copies: dict[int, Any] = {id(buffer): buffer for buffer in network.buffers()}
    copies |= {id(network.get_submodule(name)): stand_in for name, stand_in in absent.items()}
    stage: Any = copy.deepcopy(network, copies)
    stage.pipeline_relay = relay
    return stage


def run_stage(forward: Forward, network: nn.Module, inputs: Tensor, layout: Layout) -> Tensor:
    """`forward`, for a stage or the whole model. Stages after the first take hidden states."""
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
    """By the order in which `run` calls the network's modules."""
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
