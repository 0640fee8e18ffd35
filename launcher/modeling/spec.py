"""`ModelSpec`, which is all that the trainer knows of a model, and helpers for its parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.common import compat
from launcher.config.model import LoraConfig
from launcher.kernels.nf4 import PACKED, Form
from launcher.modeling.moe import MoeSpec, find_moe
from launcher.parallel.context import Layout
from launcher.parallel.mesh import local
from launcher.parallel.plan import ParallelPlan, find

if TYPE_CHECKING:
    from launcher.modeling.lora.adapter import Adapter

Region = tuple[slice, ...]  # a part of a tensor
Weights = Callable[[str, Region], Tensor]  # gives that part of the named parameter's initial weights


def _call(network: nn.Module, inputs: Tensor, layout: Layout) -> Tensor:
    return network(inputs, layout)


@dataclass(frozen=True)
class HFExportSpec:
    """How to write the model in transformers' format."""

    config: dict[str, Any]  # config.json
    name: Callable[[str], str] = str  # from our name of a module or a parameter to transformers' name
    # From a parameter, under transformers' name, to the tensors that the files hold for it.
    tensors: Callable[[str, Tensor], dict[str, Tensor]] = lambda name, tensor: {name: tensor}
    # The source's tensors that the run never loaded, such as a vision tower's, by their keys.
    passed_on: Callable[[], Iterable[tuple[str, Tensor]]] = tuple
    # By the export's dtype, patterns of the names that stay in fp32.
    kept_in_fp32: Mapping[torch.dtype, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalAttention:
    """An attention layer with a sliding window or with chunks."""

    width: int  # heads × head size
    window: int | None = None  # the size of its sliding window
    chunk: int | None = None  # the size of the chunks to which it keeps

    def keys_seen(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number of tokens that a token at each of these positions attends to."""
        seen = (positions % self.chunk if self.chunk else positions) + 1
        return np.minimum(seen, self.window) if self.window else seen


@dataclass(frozen=True)
class Flops:
    """The FLOPs of a forward and a backward pass, with no recomputation."""

    per_token: int
    per_pair: int  # for each pair that `ModelSpec.attention_pairs` counts
    forward_per_token: int = 0  # the forward pass's part of `per_token`

    def with_forward_pass(self) -> "Flops":
        """Return the FLOPs with one more forward pass."""
        per_token = self.per_token + self.forward_per_token
        return Flops(per_token, self.per_pair + self.per_pair // 3, self.forward_per_token)


@dataclass(frozen=True)
class ModelSpec:
    """A model before it has weights: its network, how to parallelise it, and how to initialise it."""

    network: nn.Module  # parameters on the meta device, buffers real; its names are the checkpoint's
    plan: ParallelPlan
    weights: Weights  # the same on every rank, and in any order of calls
    width: int  # of the hidden states
    attention_width: int = 0  # heads × head size, summed over the layers
    experts_per_token: int | None = None  # in each MoE layer
    moe: MoeSpec | None = None

    # (network, token ids, layout) -> the hidden states that `plan.head` takes, or logits if there is none
    forward: Callable[[nn.Module, Tensor, Layout], Tensor] = _call
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    # Set if the model mixes tokens outside the layout. Then a sequence must be one document, on one rank.
    no_packing_reason: str | None = None
    longest_sequence: float = math.inf  # in tokens, whatever the lengths of its documents
    scanning_layer: str | None = None  # the class of a recurrent or convolutional layer, if it has one
    fp32_residual: bool = False  # whether blocks hand on their output in fp32, whatever they compute in

    branches: bool = True  # whether the data may decide which parameters and blocks a pass uses

    frozen: frozenset[str] = frozenset()  # the parameters of train.freeze; checkpoints still hold them
    # LoRA's base, or all of a teacher. Nothing updates or saves these, so they are held in the compute dtype.
    lora_base: frozenset[str] = frozenset()
    saved_base: frozenset[str] = frozenset()  # in place of `lora_base`, where checkpoints hold the base
    quantized: Mapping[str, Form] = field(default_factory=dict)  # those of either that are held in 4 bits
    lora: LoraConfig = field(default_factory=LoraConfig)  # the config's keys, completed from `adapter`
    adapter: "Adapter | None" = None  # the peft adapter at model.path, if it continues to train
    is_tied: bool = False  # whether the head shared the embedding's weight, before any LoRA
    published_buffers: dict[str, Tensor] = field(default_factory=dict)  # read along with pretrained weights
    source: dict[str, Any] = field(default_factory=dict)  # what a resume must find unchanged in its files
    hash_unsaved: Callable[[], str] | None = None  # of the weights that no checkpoint holds; see `hasher`
    hf_export: HFExportSpec | None = None
    added_rows: range = range(0)  # the token ids by which the embedding and the head have grown
    drawn: Sequence[Sequence[str]] = ()  # groups of parameters that `weights` can only draw together
    local_attention: Sequence[LocalAttention] = ()  # the other layers attend to their whole document

    @property
    def saved_frozen(self) -> frozenset[str]:
        """The parameters that checkpoints hold although they do not train."""
        return self.frozen | self.saved_base | {name + PACKED for name in self.saved_base & {*self.quantized}}

    @property
    def can_share_prompts(self) -> bool:
        """Whether several answers can attend to one copy of their prompt."""
        has_chunks = any(layer.chunk for layer in self.local_attention)
        return not (self.no_packing_reason or self.scanning_layer or has_chunks)

    def has_added_rows(self, name: str) -> bool:
        """Return True if the parameter has a row for each token, and has grown for added tokens."""
        embedding, head = self.plan.embedding, self.plan.head
        in_ends = name.startswith((f"{embedding}.", f"{embedding}_per_layer.", f"{head}."))
        rows = self.network.get_parameter(name).shape[:1]
        return bool(self.added_rows) and in_ends and rows == (self.added_rows.stop,)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged. This may read weights, which `plan` has no need to fetch."""
        return self.source | (
            {"sample of the frozen weights": self.hash_unsaved()} if self.hash_unsaved else {}
        )

    def hasher(self) -> Callable[[], str]:
        """Return a function that hashes some rows of each weight that the network has now."""
        shapes = parameter_shapes(self.network)
        for name in filter(self.has_added_rows, list(shapes)):  # a base is the same base with more tokens
            shapes[name] = (self.added_rows.start, *shapes[name][1:])

        def hash_samples() -> str:
            digest = xxhash.xxh64()
            for name, shape in shapes.items():
                digest.update(self.weights(name, sample_region(shape)).numpy().tobytes())
            return digest.hexdigest()

        return hash_samples

    def quantized_size(self) -> int:
        """Return the number of parameters that are held in 4 bits."""
        return sum(math.prod(form.shape) for form in self.quantized.values())

    def expert_size(self) -> int:
        """Return the number of parameters in all experts."""
        return sum(p.numel() for module in self.plan.experts_of(self.network) for p in module.parameters())

    def flops_per_token(self, seq_len: int, flops: Flops | None = None) -> int:
        """Return the FLOPs of a token, in sequences of one document each. `flops` defaults to the model's."""
        flops = flops or self.flops()
        return flops.per_token + flops.per_pair * self.attention_pairs(np.arange(seq_len)) // seq_len

    def attention_pairs(self, positions: NDArray[np.int64]) -> int:
        """Count the query-key pairs of tokens that stand at these positions in their documents.

        Layers may differ, so this is their mean, weighted by their widths.
        """
        return round(self.keys_seen(positions).sum())

    def keys_seen(self, positions: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return how many tokens each attends to, as a mean over the layers."""
        seen = positions.astype(np.float64) + 1
        for layer, count in Counter(self.local_attention).items():
            seen -= count * layer.width / self.attention_width * (positions + 1 - layer.keys_seen(positions))
        return seen

    def head_flops(self) -> int:
        """Return the head's part of `Flops.per_token`."""
        head = find(self.network, self.plan.head)
        weights = [] if head is None else [weight for weight in head.parameters() if weight.ndim > 1]
        return sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in weights)

    def flops(self) -> Flops:
        embedding = find(self.network, self.plan.embedding)
        lookups = set() if embedding is None else set(embedding.modules())
        lookups |= {module for module in self.network.modules() if isinstance(module, nn.Embedding)}
        matrices = [
            parameter
            for module in self.network.modules()
            for parameter in module.parameters(recurse=False)
            if module not in lookups and parameter.ndim > 1
        ]
        matmuls = sum(
            self._weights_per_token(matrix) * (6 if matrix.requires_grad else 4) for matrix in matrices
        )
        return Flops(matmuls, 12 * self.attention_width, 2 * sum(map(self._weights_per_token, matrices)))

    def _weights_per_token(self, matrix: Tensor) -> int:
        if matrix.ndim == 3 and self.experts_per_token:
            return matrix.numel() // len(matrix) * self.experts_per_token
        return matrix.numel()


def with_moe(spec: ModelSpec, active: int, settings: Any = None) -> ModelSpec:
    """Return the spec with the network's MoE layers filled in. `settings` is transformers' config."""
    moe = find_moe(spec.network, active, settings)
    if moe is None:
        return replace(spec, moe=None, plan=replace(spec.plan, experts=(), tokenwise=()))
    experts, blocks = tuple(layer.experts for layer in moe.layers), spec.plan.blocks_of(spec.network)
    parents = [name.rpartition(".")[0] for name in experts]
    tokenwise = tuple(name for name in parents if spec.network.get_submodule(name) not in blocks)
    plan = replace(spec.plan, experts=experts, tokenwise=tokenwise)
    return replace(spec, plan=plan, moe=moe, experts_per_token=active)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Put the parameters of modules that are built in this context on the meta device. Buffers stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # a tie
            return parameter
        return nn.Parameter(parameter.to("meta", torch.float32), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def allocate(network: nn.Module, device: torch.device) -> None:
    """Give the parameters memory, keeping the ties and buffers that `to_empty` alone would lose."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    canonical = canonical_names(network)
    network.to_empty(device=device)
    for name, buffer in buffers.items():
        _set(network, name, buffer)
    for name, first in canonical.items():
        if name != first:
            _set(network, name, network.get_parameter(first))


def fill(parameters: dict[str, nn.Parameter], weights: Weights) -> None:
    """Set this rank's shard of each parameter from `weights`."""
    for name, parameter in parameters.items():
        part = local(parameter)
        if part.numel():
            part.copy_(weights(name, compat.local_region(parameter)))


def canonical_names(network: nn.Module) -> dict[str, str]:
    """Map each name of a parameter to the first one that it has. Tied weights are stored under that name."""
    first = {parameter: name for name, parameter in network.named_parameters()}
    return {name: first[parameter] for name, parameter in network.named_parameters(remove_duplicate=False)}


def stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Return the persistent buffers, which are saved with the weights."""
    stored = network.state_dict().keys()
    return {name: buffer for name, buffer in network.named_buffers() if name in stored}


def find_blocks(network: nn.Module) -> str | None:
    """Return the name of the ModuleList or Sequential that holds the most parameters."""
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in network.named_modules()
        if name and isinstance(module, nn.ModuleList | nn.Sequential)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def parameter_shapes(network: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}


def full_region(shape: Sequence[int], region: Region = ()) -> Region:
    """Return `region` with a start and a stop in every dimension. By default it covers the whole tensor."""
    parts = (*region, *[slice(None)] * (len(shape) - len(region)))
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(parts, shape, strict=True))


def sample_region(shape: Sequence[int]) -> Region:
    """Return a region of about 65,536 values in the middle of a tensor."""
    if not shape:
        return ()
    rows = min(shape[0], max(1, 2**16 // math.prod(shape[1:])))
    first = (shape[0] - rows) // 2
    return full_region(shape, (slice(first, first + rows),))


def _set(network: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, value)
