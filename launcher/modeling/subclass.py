"""A user's subclass of the built-in decoder, which keeps its initialisation and its parallel plans."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.config.targets import check_args, import_callable
from launcher.modeling.decoder import Decoder, DecoderShape
from launcher.modeling.llama import RESIDUAL_LAYERS, initial_weights, residual_divisor
from launcher.modeling.seeded_init import SeededInit
from launcher.modeling.spec import ModelSpec, Region, meta_parameters, with_mixture

_TORCH_DEFAULTS = [layer.reset_parameters for layer in (nn.Linear, nn.Embedding, nn.RMSNorm)]


def subclass_spec(base: ModelSpec, shape: DecoderShape, config: Config) -> ModelSpec:
    """`base` is the spec of the decoder itself, in that shape."""
    model = config.model
    kind = import_callable("model.target", model.target)
    if not (isinstance(kind, type) and issubclass(kind, Decoder)):
        raise UsageError(
            f"model.target={model.target} is no subclass of launcher.Decoder; "
            "for a model that is all your own, add model=custom."
        )
    check_args("model.args", kind, 1, model.args)
    construct = partial(kind, shape, **model.args)
    seeded = SeededInit(construct, config.seed)
    network, sizes, base_sizes = seeded.network, _sizes(seeded.network), _sizes(base.network)
    untouched = _left_to_the_decoder(construct)
    kept = {name for name, size in sizes.items() if base_sizes.get(name) == size}
    if not (model.path and model.pretrained):
        kept &= untouched
    residual = _residual_weights(network, shape)

    def weights(name: str, region: Region) -> Tensor:
        if name in kept:
            return base.weights(name, region)
        if name not in untouched:
            return seeded(name, region)
        values = initial_weights(shape, sizes, config.seed, name, region)
        return values / residual_divisor(shape) if name in residual else values

    plan = base.plan
    if _inside_split_layers(network) != _inside_split_layers(base.network):
        plan = replace(plan, tensor=None, tensor_units=None)
    if obstacle := _why_not_stages(network):
        plan = replace(plan, stage=partial(_refuse_stages, f"{kind.__name__} {obstacle}"))
    identity = {**base.identity, "class": kind.__name__}
    # transformers has no class that computes what this one does, so there is no publication.
    spec = replace(
        base, network=network, plan=plan, weights=weights, branches=True, identity=identity, publication=None
    )
    not_drawn = kept | untouched
    spec = replace(spec, drawn=[[name for name in group if name not in not_drawn] for group in seeded.groups])
    return with_mixture(spec, shape.active_experts)


def _sizes(network: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in network.named_parameters()}


def _residual_weights(network: nn.Module, shape: DecoderShape) -> set[str]:
    """Return the weights that stand in for `o_proj` or `down_proj` under other names.

    In a module of a block that has neither, that is the last linear layer with the model's width as output.
    """
    found: set[str] = set()
    for name, module in network.named_modules():
        children = dict(module.named_children())
        is_in_block = name.startswith("layers.") and name.count(".") > 1
        if is_in_block and not any(child.endswith(RESIDUAL_LAYERS) for child in children):
            writers = [
                child
                for child, layer in children.items()
                if isinstance(layer, nn.Linear) and layer.out_features == shape.dim
            ]
            found.update(f"{name}.{child}.weight" for child in writers[-1:])
    return found


def _inside_split_layers(network: nn.Module) -> set[str]:
    """Tensor parallelism knows how to split the decoder's own attention and feed-forward layers."""
    return {name for name, _ in network.named_parameters() if ".self_attn." in name or ".mlp." in name}


def _why_not_stages(network: nn.Module) -> str | None:
    if type(network).forward is not Decoder.forward:
        return "has a forward of its own, which every stage would run"
    for name, _ in network.named_parameters():
        if name.partition(".")[0] not in ("embed_tokens", "layers", "norm", "lm_head"):
            return f"has the parameter {name}, which belongs to no stage"
    return None


def _refuse_stages(reason: str, *_: Any) -> nn.Module:
    raise UsageError(f"{reason}; put the change in a block, embed_tokens or norm, or set mesh.pp=1.")


def _left_to_the_decoder(construct: partial[Decoder]) -> set[str]:
    """Return the parameters to which the constructor gives no values of the user's own.

    These are made empty, and are either left so or given torch's default by one of its basic layers.
    """
    with _Writes() as writes, register_module_parameter_registration_hook(writes.note), meta_parameters():
        network = construct()
    untouched = set()
    for name, parameter in network.named_parameters():
        path, _, attribute = name.rpartition(".")
        owner = network.get_submodule(path)
        default_writes = 1 if getattr(type(owner), "reset_parameters", None) in _TORCH_DEFAULTS else 0
        is_supported = parameter.ndim in (1, 2, 3)
        if (
            is_supported
            and writes.began_empty.get((owner, attribute))
            and writes.counts[parameter] <= default_writes
        ):
            untouched.add(name)
    return untouched


class _Writes(TorchFunctionMode):
    """Counts the writes to each parameter, and notes which were made from `torch.empty`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()
        self.began_empty: dict[tuple[nn.Module, str], bool] = {}
        self._last_empty: Tensor | None = None

    def note(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        empty = self._last_empty
        if not parameter.is_meta:  # which is a tie
            self.began_empty[module, name] = empty is not None and parameter.data_ptr() == empty.data_ptr()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        subject = args[0] if args else kwargs.get("tensor")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_")))
        if isinstance(subject, nn.Parameter) and (in_place or getattr(func, "__self__", None) is Tensor.data):
            self.counts[subject] += 1
        elif in_place and subject is self._last_empty:
            self._last_empty = None
        result = func(*args, **kwargs)
        if func is torch.empty:
            self._last_empty = result
        return result
