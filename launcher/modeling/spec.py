"""A model before it has weights: all that the trainer knows of any model."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.common import compat
from launcher.config.model import LoraConfig
from launcher.modeling.moe import MoeSpec, find_moe
from launcher.parallel.context import Layout
from launcher.parallel.mesh import local
from launcher.parallel.plan import ParallelPlan, find

if TYPE_CHECKING:
    from launcher.modeling.lora.adapter import Adapter

Region = tuple[slice, ...]
Weights = Callable[[str, Region], Tensor]


def _call(network: nn.Module, inputs: Tensor, layout: Layout) -> Tensor:
    return network(inputs, layout)


@dataclass(frozen=True)
class HFExportSpec:
    """How an export writes the model for transformers."""

    config: dict[str, Any]  # config.json
    name: Callable[[str], str] = str  # of a module or a parameter, once transformers has loaded it
    tensors: Callable[[str, Tensor], dict[str, Tensor]] = lambda name, tensor: {name: tensor}  # in the files
    # The source's tensors that the run never loaded, such as a vision tower's, by their keys.
    passed_on: Callable[[], Iterable[tuple[str, Tensor]]] = tuple
    # By the export's dtype, patterns of the names that stay in fp32.
    kept_in_fp32: Mapping[torch.dtype, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class LocalAttention:
    """A layer that attends to only a part of its document."""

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
    per_score: int  # for each pair that `ModelSpec.attention_pairs` counts
    forward_per_token: int = 0  # the forward pass's part of `per_token`

    def with_forward_pass(self) -> "Flops":
        """Return the FLOPs with one more forward pass."""
        per_token = self.per_token + self.forward_per_token
        return Flops(per_token, self.per_score + self.per_score // 3, self.forward_per_token)


@dataclass(frozen=True)
class ModelSpec:
    network: nn.Module  # parameters on the meta device, buffers real; its names are the checkpoint's
    plan: ParallelPlan
    weights: Weights  # one region of a parameter's first value, the same whoever asks and in any order
    width: int  # of the hidden states
    attention_width: int = 0  # heads × head size, summed over the layers
    experts_per_token: int | None = None  # of each stack of experts
    moe: MoeSpec | None = None

    # (network, token ids, layout) -> the hidden states that `plan.head` takes, or logits if there is none
    forward: Callable[[nn.Module, Tensor, Layout], Tensor] = _call
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    # Why tokens meet outside the layout, if they do. Then a row must be one document, on one rank.
    no_packing_reason: str | None = None
    scanning_layer: str | None = None  # the class of a recurrent or convolutional layer, if it has one
    fp32_residual: bool = False  # whether blocks hand on their output in fp32, whatever they compute in

    branches: bool = True  # whether the data may decide which parameters and blocks a pass uses

    frozen: frozenset[str] = frozenset()  # those of train.freeze, which checkpoints hold all the same
    # The base model's under LoRA. Nothing updates or saves them, so they are held in the compute dtype.
    lora_base: frozenset[str] = frozenset()
    saved_base: frozenset[str] = frozenset()  # in place of `lora_base`, where checkpoints hold the base
    lora: LoraConfig = field(default_factory=LoraConfig)  # the config's keys, completed from `adapter`
    adapter: "Adapter | None" = None  # that of model.path, if it continues to train
    is_tied: bool = False  # whether the head shared the embedding's weight, before any LoRA
    published_buffers: dict[str, Tensor] = field(default_factory=dict)  # read along with pretrained weights
    identity: dict[str, Any] = field(default_factory=dict)  # of what a checkpoint relies on and does not hold
    hf_export: HFExportSpec | None = None
    added_rows: range = range(0)  # the token ids by which the embedding and the head have grown
    drawn: Sequence[Sequence[str]] = ()  # groups of parameters that `weights` makes whole, and all at once
    local_attention: Sequence[LocalAttention] = ()  # the other layers attend to their whole document

    @property
    def saved_frozen(self) -> frozenset[str]:
        """The parameters that checkpoints hold although they do not train."""
        return self.frozen | self.saved_base

    def has_added_rows(self, name: str) -> bool:
        """Whether that parameter has a row for each token, and more of them than its source."""
        embedding, head = self.plan.embedding, self.plan.head
        in_ends = name.startswith((f"{embedding}.", f"{embedding}_per_layer.", f"{head}."))
        rows = self.network.get_parameter(name).shape[:1]
        return bool(self.added_rows) and in_ends and rows == (self.added_rows.stop,)

    def expert_size(self) -> int:
        """The number of parameters in stacks of experts."""
        return sum(p.numel() for stack in self.plan.experts_of(self.network) for p in stack.parameters())

    def flops_per_token(self, seq_len: int) -> int:
        """Return the model FLOPs of a token, in sequences that are one document each."""
        flops = self.flops()
        return flops.per_token + flops.per_score * self.attention_pairs(np.arange(seq_len)) // seq_len

    def attention_pairs(self, positions: NDArray[np.int64]) -> int:
        """Count the pairs of a query and a key that it sees, for tokens at these positions of documents.

        Layers may differ, so this is their mean, weighted by their widths.
        """
        causal = int((positions + 1).sum())
        hidden = sum(
            count * layer.width * (causal - int(layer.keys_seen(positions).sum()))
            for layer, count in Counter(self.local_attention).items()
        )
        return causal - hidden // max(1, self.attention_width)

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
        products = sum(self._used(matrix) * (6 if matrix.requires_grad else 4) for matrix in matrices)
        return Flops(products, 12 * self.attention_width, 2 * sum(map(self._used, matrices)))

    def _used(self, matrix: Tensor) -> int:
        if matrix.ndim == 3 and self.experts_per_token:
            return matrix.numel() // len(matrix) * self.experts_per_token
        return matrix.numel()


def with_moe(spec: ModelSpec, active: int, settings: Any = None) -> ModelSpec:
    """The spec, knowing of any experts that its network has. `settings` is transformers' config."""
    moe = find_moe(spec.network, active, settings)
    if moe is None:
        return replace(spec, moe=None, plan=replace(spec.plan, experts=(), tokenwise=()))
    blocks, tokenwise = spec.plan.blocks_of(spec.network), []
    for layer in moe.layers:
        parent = layer.experts.rpartition(".")[0]
        if spec.network.get_submodule(parent) not in blocks:
            tokenwise.append(parent)
    plan = replace(spec.plan, experts=tuple(x.experts for x in moe.layers), tokenwise=tuple(tokenwise))
    return replace(spec, plan=plan, moe=moe, experts_per_token=active)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules built in here get their parameters on the meta device, and real buffers."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # a tie
            return parameter
        return nn.Parameter(parameter.to("meta", torch.float32), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def allocate(network: nn.Module, device: torch.device) -> None:
    """Give the parameters memory, keeping the ties and buffers that `to_empty` alone would lose."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    first_names = canonical_names(network)
    network.to_empty(device=device)
    for name, buffer in buffers.items():
        _set(network, name, buffer)
    for name, first in first_names.items():
        if name != first:
            _set(network, name, network.get_parameter(first))


def fill(parameters: dict[str, nn.Parameter], weights: Weights) -> None:
    """Write this rank's part of each parameter."""
    for name, parameter in parameters.items():
        if (part := local(parameter)).numel():
            part.copy_(weights(name, compat.local_region(parameter)))


def canonical_names(network: nn.Module) -> dict[str, str]:
    """From each name of a parameter to its first, under which tied weights are stored."""
    first = {parameter: name for name, parameter in network.named_parameters()}
    return {name: first[parameter] for name, parameter in network.named_parameters(remove_duplicate=False)}


def stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Those that belong with the weights, unlike rotary tables."""
    stored = network.state_dict().keys()
    return {name: buffer for name, buffer in network.named_buffers() if name in stored}


def find_blocks(network: nn.Module) -> str | None:
    """The name of the container of modules that holds the most parameters."""
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in network.named_modules()
        if name and isinstance(module, nn.ModuleList | nn.Sequential)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def sample_region(shape: Sequence[int]) -> Region:
    """About 65,536 values from the middle of a tensor."""
    if not shape:
        return ()
    rows = min(shape[0], max(1, 2**16 // math.prod(shape[1:])))
    first = (shape[0] - rows) // 2
    return slice(first, first + rows), *(slice(0, size) for size in shape[1:])


def _set(network: nn.Module, name: str, value: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(network.get_submodule(owner), attribute, value)
