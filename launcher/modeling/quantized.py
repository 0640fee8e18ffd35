"""Holding a model's frozen matrices in 4 bits, for QLoRA and for a teacher.

A quantised spec still has an ordinary network, and its `weights` give the dequantised values. So an export,
`verify` and generation see the model that was trained. Only `hold_packed` changes a network.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.kernels.nf4 import PACKED, Form
from launcher.modeling.moe import find_moe
from launcher.modeling.spec import ModelSpec, Region, Weights, full_region
from launcher.modeling.weight_files import Readable
from launcher.parallel.fsdp_units import count_uses
from launcher.parallel.plan import ParallelPlan, find


def with_quantized(spec: ModelSpec, key: str) -> ModelSpec:
    """Return the spec with its frozen matrices quantised. `key` is the one that asks for this."""
    forms = quantizable(spec.network, spec.plan)
    # Experts that are not in the plan compute by their own code, which could not read packed weights.
    forms = {
        name: form
        for name, form in forms.items()
        if not spec.network.get_parameter(name).requires_grad and (len(form.shape) == 2 or spec.plan.experts)
    }
    if not forms:
        raise UsageError(f"{key} is for frozen linear layers, and this model has none; set it to null.")
    return replace(spec, quantized=forms, weights=Quantized(spec.weights, forms))


def quantizable(network: nn.Module, plan: ParallelPlan) -> dict[str, Form]:
    """Return the matrices of the linear layers and the experts, except the head, routers and tied ones."""
    moe = find_moe(network, active=0)
    layers = moe.layers if moe else ()
    spared = [find(network, name) for name in (plan.head, *(layer.router for layer in layers))]
    inside = {module for top in spared if top is not None for module in top.modules()}
    experts, uses, forms = {layer.experts for layer in layers}, count_uses(network), {}
    for path, module in network.named_modules():
        is_conv1d = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        names: tuple[str, ...] = ()
        if path in experts:
            names = ("gate_up_proj", "up_proj", "down_proj")
        elif (type(module) is nn.Linear or is_conv1d) and module not in inside:
            names = ("weight",)
        for name, weight in module.named_parameters(recurse=False):
            if name in names and uses[weight] == 1:
                is_transposed = is_conv1d or bool(getattr(module, "is_transposed", False))
                forms[f"{path}.{name}"] = Form(tuple(weight.shape), is_transposed)
    return forms


@dataclass(frozen=True)
class Quantized:
    """A `Weights` function that quantises another's, a region at a time.

    It gives the packed parameters, and under the original names their dequantised values. It works on the
    host, so that the values are the same on every kind of device.
    """

    original: Weights
    forms: Mapping[str, Form]

    def __call__(self, name: str, region: Region) -> Tensor:
        weight = name.removesuffix(PACKED)
        form = self.forms.get(weight)
        if form is None:
            return self.original(name, region)
        pack = partial(form.pack, partial(self.original, weight))
        if name == weight:
            return form.read(pack, full_region(form.shape, region))
        return pack(full_region(form.packed_shape, region))


@dataclass(frozen=True)
class Dequantized:
    """A stored tensor, with the values that it has once it is quantised."""

    stored: Readable
    form: Form

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def read(self, region: Region) -> Tensor:
        return self.form.read(partial(self.form.pack, self.stored.read), full_region(self.shape, region))


class PackedLinear(nn.Linear):
    forms: dict[str, Form]
    compute_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantised copy, for the few models that read a layer's weight without calling the layer."""
        return self.forms["weight"].unpack(getattr(self, f"weight{PACKED}"), self.compute_dtype)

    def forward(self, x: Tensor) -> Tensor:
        output = self.forms["weight"].multiply(x, getattr(self, f"weight{PACKED}"))
        return output if self.bias is None else output + self.bias


def hold_packed(network: nn.Module, forms: Mapping[str, Form], dtype: torch.dtype) -> None:
    """Replace those of the weights that the network has with packed parameters, on the meta device."""
    present = dict(network.named_parameters())
    for name, form in forms.items():
        if name not in present:  # it belongs to another pipeline stage
            continue
        path, _, own = name.rpartition(".")
        module = network.get_submodule(path)
        delattr(module, own)
        packed = torch.empty(form.packed_shape, dtype=torch.float32, device="meta")
        module.register_parameter(own + PACKED, nn.Parameter(packed, requires_grad=False))
        vars(module).setdefault("forms", {})[own] = form
        vars(module)["compute_dtype"] = dtype
        if own == "weight":
            module.__class__ = PackedLinear
