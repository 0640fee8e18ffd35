"""Tensor parallelism with sequence parallelism.

Between attention and feed-forward layers, each rank holds a part of the sequence. Inside them, it holds the
whole sequence and a part of the heads or features.
"""

from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch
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

from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.kernels.loss import Vocabulary
from launcher.parallel.plan import ParallelPlan, find


def check_tensor_plan(plan: ParallelPlan, degree: int) -> None:
    if not (plan.tensor and plan.embedding and plan.head):
        raise UsageError("This model has no plan for tensor parallelism; set mesh.tp=1.")
    for name, count in (plan.tensor_units or {}).items():
        if count % degree:
            raise UsageError(f"mesh.tp={degree} does not divide the model's {count} {name}; use a divisor.")


def apply_tp(network: nn.Module, plan: ParallelPlan, mesh: DeviceMesh) -> None:
    """Split the network's layers over the mesh in place, as the plan says."""
    embedding, head = find(network, plan.embedding), find(network, plan.head)
    frozen = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]

    def apply(module: nn.Module, style: ParallelStyle) -> None:
        parallelize_module(module, mesh, style, src_data_rank=None)

    for block in plan.blocks_of(network):
        styles = {name: style for name, style in (plan.tensor or {}).items() if find(block, name)}
        for name, style in styles.items():
            layer = block.get_submodule(name)
            split = ColwiseParallel() if style == "colwise" else RowwiseParallel(output_layouts=Shard(1))
            apply(_base(layer), split)
            if layer is not _base(layer):
                _split_adapter(layer, style, mesh)
        colwise = [name for name, style in styles.items() if style == "colwise"]
        latent = {name.rpartition(".")[0] for name in plan.tensor_whole}
        for parent in {name.rpartition(".")[0] for name in colwise}:
            gather = partial(_gather, mesh, parent in latent)
            block.get_submodule(parent).register_forward_pre_hook(gather, with_kwargs=True)
        for name in colwise:
            if name.rpartition(".")[0] in latent:
                _base(block.get_submodule(name)).register_forward_pre_hook(
                    partial(_share_gradient, mesh.size()), prepend=True
                )
            if parts := (plan.tensor_fused or {}).get(name):
                block.get_submodule(name).register_forward_hook(Regrouping(parts, mesh))
        for name in plan.tensor_whole:
            if find(block, name):
                _distribute_parameters(block.get_submodule(name), mesh, recurse=True)
        divide_heads(block, plan, mesh.size())
    _split_ends(embedding, head, mesh)

    # What is left are norms, routers and shared experts. Each rank applies them to other tokens or heads, so
    # their gradients add up. Stacks of experts are left to FSDP, on a mesh of their own.
    experts = {module for stack in plan.experts_of(network) for module in stack.modules()}
    tops = (find(network, name) for name in plan.tokenwise)
    tokenwise = {module for top in tops if top is not None for module in top.modules()}
    for name, module in network.named_modules():
        if module in experts or all(isinstance(p, DTensor) for p in module.parameters(recurse=False)):
            continue
        if module in tokenwise or module in plan.blocks_of(network):
            _distribute_parameters(module, mesh)
        elif next(module.children(), None) is None:
            apply(module, SequenceParallel(use_local_output=True))
        else:
            raise UsageError(f"Tensor parallelism cannot split the parameters of {name}; set mesh.tp=1.")
    for name in frozen:  # SequenceParallel makes new parameters, which all train
        network.get_parameter(name).requires_grad_(False)


def _base(layer: nn.Module) -> nn.Module:
    """Return the layer that a LoRA layer wraps, or else the layer itself."""
    return getattr(layer, "base_layer", layer)


def _split_adapter(layer: Any, style: str, mesh: DeviceMesh) -> None:
    """Split the factor of a LoRA layer that meets the split features. Every rank has the other one whole."""
    a, b = layer.lora_A["default"], layer.lora_B["default"]
    if style == "colwise":
        layer.lora_dropout["default"].register_forward_pre_hook(lambda module, args: as_plain(args[0]))
        _distribute_parameters(a, mesh)
        _distribute_parameters(b, mesh, Shard(0))
    else:
        parallelize_module(a, mesh, RowwiseParallel(output_layouts=Shard(1)), src_data_rank=None)
        _distribute_parameters(b, mesh)


def _split_ends(embedding: nn.Module | None, head: nn.Module | None, mesh: DeviceMesh) -> None:
    """Split the embedding and the head by their vocabulary, and keep the ties between them.

    A vocabulary that the ranks do not divide is stored whole, as is an embedding that LoRA updates. The loss
    shares out the head all the same.
    """
    before = {} if embedding is None else {p: name for name, p in embedding.named_parameters()}
    if (
        isinstance(embedding, nn.Embedding)
        and len(before) == 1
        and embedding.num_embeddings % mesh.size() == 0
    ):
        style = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        parallelize_module(embedding, mesh, style, src_data_rank=None)
    elif embedding is not None:
        embedding.register_forward_pre_hook(partial(_own_tokens, mesh))
        _distribute_parameters(embedding, mesh, recurse=True)
    if embedding is not None:  # its output is a view, on which a write in place would lose FSDP's hook
        embedding.register_forward_hook(lambda module, args, output: output.clone())
    if head is None:
        return
    rows = _base(head).weight.shape[0]  # type: ignore[index]
    for name, parameter in list(head.named_parameters()):
        path, _, own = name.rpartition(".")
        if embedding is not None and parameter in before:
            split = embedding.get_parameter(before[parameter])
        else:
            by_token = own in ("weight", "bias") and "lora_A" not in path and rows % mesh.size() == 0
            placement = Shard(0) if by_token else Replicate()
            data = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
            split = nn.Parameter(data, parameter.requires_grad)
        setattr(head.get_submodule(path), own, split)


def as_plain(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor. The gradients of a replicated one are summed over the ranks."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local(grad_placements=[Partial()] if tensor.placements[0].is_replicate() else None)


def divide_heads(block: nn.Module, plan: ParallelPlan, degree: int) -> None:
    """Tell each layer with a fused projection how many heads it keeps. Others infer that from shapes."""
    for name in plan.tensor_fused or ():
        if plan.divide_heads and find(block, name):
            plan.divide_heads(block.get_submodule(name.rpartition(".")[0]), degree)


def _distribute_parameters(
    module: nn.Module, mesh: DeviceMesh, split: Shard | None = None, *, recurse: bool = False
) -> None:
    """Replicate or `split` a module's parameters, and let its `forward` see them as plain tensors."""
    names = [name for name, _ in module.named_parameters(recurse=recurse)]
    for name in names:
        parameter, (path, _, own) = module.get_parameter(name), name.rpartition(".")
        data = distribute_tensor(parameter.detach(), mesh, [split or Replicate()], src_data_rank=None)
        setattr(module.get_submodule(path), own, nn.Parameter(data))

    def plain_parameters(module: nn.Module) -> dict[str, Tensor]:
        return {name: as_plain(reduce(getattr, name.split("."), module)) for name in names}  # type: ignore[arg-type]

    compat.substitute_parameters(module, plain_parameters)


def _gather(
    mesh: DeviceMesh, plain: bool, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Gather the whole sequence as a layer's input. It is a forward pre-hook.

    With `plain`, the layer gets a plain tensor whose gradients are summed over the ranks, as a layer needs if
    some of its Linears are not split.
    """

    def whole(x: Tensor) -> Tensor:
        gathered = _whole_sequence(x, mesh)
        return gathered.to_local(grad_placements=[Partial()]) if plain else gathered

    if args:
        return (whole(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": whole(kwargs["hidden_states"])}


def _share_gradient(ranks: int, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    """Divide an input's gradient by the ranks, since a column-wise layer gives each rank all of it."""
    return _DividedGradient.apply(args[0], ranks)


class _DividedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.ranks, None


def _whole_sequence(x: Tensor, mesh: DeviceMesh) -> DTensor:
    return DTensor.from_local(x, mesh, [Shard(1)], run_check=False).redistribute(placements=[Replicate()])


def _own_tokens(mesh: DeviceMesh, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].chunk(mesh.size(), dim=1)[mesh.get_local_rank()].contiguous()


def own_token_ids(vocab_size: int, mesh: DeviceMesh) -> range:
    """Return the token ids whose logits this rank computes."""
    return shares((vocab_size,), mesh.get_local_rank(), mesh.size())[0]


def share_vocabulary(hidden: Tensor, head: nn.Linear, update: Tensor | None) -> tuple[Tensor, Vocabulary]:
    """Return the whole sequence, and this rank's part of the head and of LoRA's `update` to it."""
    if not isinstance(head.weight, DTensor):
        return hidden, Vocabulary(head.weight, head.bias, head.out_features, update=update)
    mesh = head.weight.device_mesh
    ids = own_token_ids(head.out_features, mesh)

    def part(tensor: Any) -> Any:
        if tensor is None or (isinstance(tensor, DTensor) and tensor.placements[0].is_shard()):
            return tensor if tensor is None else tensor.to_local()
        return as_plain(tensor)[ids.start : ids.stop]

    widest, whole = -(-head.out_features // mesh.size()), as_plain(_whole_sequence(hidden, mesh))
    return whole, Vocabulary(
        part(head.weight), part(head.bias), widest, ids.start, mesh.get_group(), part(update)
    )


def shares(parts: tuple[int, ...], rank: int, ranks: int) -> list[range]:
    """Return the features that `rank` works with, for each part of a fused projection's output."""
    starts = accumulate(parts[:-1], initial=0)
    return [
        range(start + width * rank // ranks, start + width * (rank + 1) // ranks)
        for start, width in zip(starts, parts, strict=True)
    ]


class Regrouping:
    """A forward hook for a column-wise Linear whose output is several parts, such as Q, K and V.

    Its weight is sharded into even runs of rows like any other, so checkpoints hold it in its published
    layout. A rank then has some of one part and none of another. An all-to-all leaves it with its share of
    each.
    """

    def __init__(self, parts: tuple[int, ...], mesh: DeviceMesh) -> None:
        rank, ranks = mesh.get_local_rank(), mesh.size()
        outgoing = [_pieces(parts, rank, other, ranks) for other in range(ranks)]
        incoming = [_pieces(parts, other, rank, ranks) for other in range(ranks)]
        self.group = mesh.get_group().group_name
        self.spans = [(piece.start, piece.stop) for pieces in outgoing for piece in pieces]
        self.widths = [len(piece) for pieces in incoming for piece in pieces]
        self.sent = [sum(map(len, pieces)) for pieces in outgoing]
        self.received = [sum(map(len, pieces)) for pieces in incoming]

    def __call__(self, linear: nn.Module, args: Any, output: Tensor) -> Tensor:
        rows, columns, features = output.shape
        # Each piece travels as it lies in memory, and counts as many rows of the buffer as it has features.
        buffer = torch.cat([output[..., start:stop].flatten() for start, stop in self.spans])
        arrived = _Exchange.apply(buffer.view(features, -1), self.sent, self.received, self.group)
        return torch.cat([piece.view(rows, columns, -1) for piece in arrived.split(self.widths)], dim=-1)


def _pieces(parts: tuple[int, ...], sender: int, receiver: int, ranks: int) -> list[range]:
    """Return the features of `sender` that `receiver` needs, counted from the sender's first."""
    count = sum(parts) // ranks
    first = sender * count
    pieces = (
        range(max(0, x.start - first), min(count, x.stop - first)) for x in shares(parts, receiver, ranks)
    )
    return [piece for piece in pieces if piece]


class _Exchange(torch.autograd.Function):
    """A differentiable all-to-all of fixed sizes. It uses functional collectives, so that it compiles."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
        ctx.way_back = received, sent, group
        return compat.all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return compat.all_to_all(grad.contiguous(), *ctx.way_back), None, None, None
