"""Tensor parallelism with sequence parallelism.

Between attention and feed-forward layers, each rank holds a part of the sequence. Inside them, it holds
the whole sequence and a part of the heads or features.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from launcher.errors import UsageError
from launcher.parallel.plan import ParallelPlan, find


def check_tensor_plan(plan: ParallelPlan, degree: int) -> None:
    if not (plan.tensor and plan.embedding and plan.head):
        raise UsageError("This model has no plan for tensor parallelism; set mesh.tp=1.")
    for name, count in (plan.tensor_units or {}).items():
        if count % degree:
            raise UsageError(f"mesh.tp={degree} does not divide the model's {count} {name}; use a divisor.")


def apply_tp(network: nn.Module, plan: ParallelPlan, mesh: DeviceMesh) -> None:
    embedding, head = find(network, plan.embedding), find(network, plan.head)
    tied = embedding is not None and head is not None and embedding.weight is head.weight
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]

    def apply(module: nn.Module, style: ParallelStyle) -> None:
        parallelize_module(module, mesh, style, src_data_rank=None)

    for block in plan.blocks_of(network):
        styles = plan.tensor or {}
        for name, style in styles.items():
            split = ColwiseParallel() if style == "colwise" else RowwiseParallel(output_layouts=Shard(1))
            apply(block.get_submodule(name), split)
        for layer in {name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}:
            block.get_submodule(layer).register_forward_pre_hook(partial(_gather, mesh), with_kwargs=True)

    # A vocabulary that the ranks do not divide is stored whole; the loss shares it out all the same.
    if isinstance(embedding, nn.Embedding) and embedding.num_embeddings % mesh.size() == 0:
        apply(embedding, RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)))
    elif embedding is not None:
        embedding.register_forward_pre_hook(partial(_own_tokens, mesh))
        apply(embedding, SequenceParallel(use_local_output=True))
    if embedding is not None:  # its output is a view, on which a write in place would lose FSDP's hook
        embedding.register_forward_hook(lambda module, args, output: output.clone())
    if head is not None:
        for name, parameter in list(head.named_parameters()):
            placement = Replicate() if len(parameter) % mesh.size() else Shard(0)
            data = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
            setattr(head, name, nn.Parameter(data, parameter.requires_grad))
        if tied and embedding is not None:
            head.weight = embedding.weight

    # What is left are norms. Each rank applies them to other tokens or heads, so their gradients add up.
    for name, module in network.named_modules():
        if any(not isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False)):
            if next(module.children(), None) is None:
                apply(module, SequenceParallel(use_local_output=True))
            elif module in plan.blocks_of(network):
                _replicate_own_parameters(module, mesh)
            else:
                raise UsageError(f"Tensor parallelism cannot split the parameters of {name}; set mesh.tp=1.")
    for name in frozen:  # SequenceParallel makes new parameters, which all train
        network.get_parameter(name).requires_grad_(False)


def _replicate_own_parameters(block: nn.Module, mesh: DeviceMesh) -> None:
    """The block works on plain tensors, so while it runs it finds those under its parameters' names."""
    names, forward = [name for name, _ in block.named_parameters(recurse=False)], block.forward
    for name in names:
        parameter = getattr(block, name)
        data = distribute_tensor(parameter.detach(), mesh, [Replicate()], src_data_rank=None)
        setattr(block, name, nn.Parameter(data))

    def with_plain_parameters(*args: Any, **kwargs: Any) -> Any:
        for name in names:
            vars(block)[name] = getattr(block, name).to_local(grad_placements=[Partial()])
        try:
            return forward(*args, **kwargs)
        finally:
            for name in names:
                del vars(block)[name]

    block.forward = with_plain_parameters


def _gather(
    mesh: DeviceMesh, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (_whole_sequence(args[0], mesh), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": _whole_sequence(kwargs["hidden_states"], mesh)}


def _whole_sequence(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(x, mesh, [Shard(1)], run_check=False).redistribute(placements=[Replicate()])


def _own_tokens(mesh: DeviceMesh, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].chunk(mesh.size(), dim=1)[mesh.get_local_rank()].contiguous()


@dataclass(frozen=True)
class Vocabulary:
    """The part of the output projection that this rank applies."""

    weight: Tensor
    bias: Tensor | None
    widest: int  # the rows of the largest part, the same number on every rank
    first: int = 0  # the token id of the weight's first row
    group: dist.ProcessGroup | None = None  # the ranks that hold the other parts
    update: Tensor | None = None  # LoRA's B. Its inputs are then the last columns of the hidden states


def share_vocabulary(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Vocabulary]:
    """The whole sequence and this rank's part of the head; without tensor parallelism, both as they are."""
    if not isinstance(head.weight, DTensor):
        return hidden, Vocabulary(head.weight, head.bias, head.out_features)
    mesh = head.weight.device_mesh
    first, last = (head.out_features * (mesh.get_local_rank() + n) // mesh.size() for n in (0, 1))

    def part(tensor: Any) -> Tensor:
        if tensor.placements[0].is_shard():
            return tensor.to_local()
        return tensor.to_local(grad_placements=[Partial()])[first:last]

    widest = -(-head.out_features // mesh.size())
    whole = _whole_sequence(hidden, mesh).to_local(grad_placements=[Partial()])
    bias = None if head.bias is None else part(head.bias)
    return whole, Vocabulary(part(head.weight), bias, widest, first, mesh.get_group())
