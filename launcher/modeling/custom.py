"""Specs for a user's models: any module, or a subclass of the built-in decoder. See docs/extending.md."""

import inspect
from collections import Counter
from collections.abc import Callable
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
from launcher.modeling.init import SeededInit
from launcher.modeling.llama.decoder import Decoder, DecoderShape
from launcher.modeling.llama.spec import RESIDUAL_LAYERS, initial_weights, residual_divisor
from launcher.modeling.spec import ModelSpec, Region, find_blocks, meta_parameters, parameter_shapes, with_moe
from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan, find

_TORCH_DEFAULTS = [layer.reset_parameters for layer in (nn.Linear, nn.Embedding, nn.RMSNorm)]


def custom_spec(config: Config, vocab_size: int) -> ModelSpec:
    """Return the spec of the module that `model.target` constructs."""
    constructor, args = import_callable("model.target", config.model.target), dict(config.model.args)
    if isinstance(constructor, type) and issubclass(constructor, Decoder) and _needs_shape(constructor, args):
        raise UsageError(
            f"{constructor.__name__} is a launcher.Decoder, and takes its shape from the model keys; "
            "in place of model=custom choose one that has them, such as model=tiny, and keep model.target."
        )
    if "vocab_size" in args:
        raise UsageError("Set model.vocab_size instead of model.args.vocab_size; the data are checked by it.")
    if "vocab_size" in inspect.signature(constructor).parameters:
        args["vocab_size"] = vocab_size
    elif vocab_size > (config.model.vocab_size or vocab_size):
        raise UsageError(
            f"The added tokens need a vocabulary of {vocab_size}, and {config.model.target} cannot grow; "
            "give its constructor a vocab_size parameter."
        )
    check_args("model.args", constructor, 0, args)

    seeded_init = SeededInit(partial(_construct, constructor, args), config.seed)
    network = seeded_init.network
    plan, name = plan_of(network), type(network).__name__
    for module in network.modules():
        if getattr(module, "track_running_stats", False):
            raise UsageError(
                f"{name} has a {type(module).__name__}, which depends on the mesh; use LayerNorm."
            )
    takes_layout = "layout" in inspect.signature(network.forward).parameters
    tables = [module for module in network.modules() if isinstance(module, nn.Embedding)]
    width = tables[0].embedding_dim if tables else 0
    return ModelSpec(
        network,
        plan,
        seeded_init,
        width,
        attention_width=width * len(plan.blocks_of(network)),
        forward=partial(_call, takes_layout, None if plan.head else vocab_size),
        no_packing_reason=None if takes_layout else f"{name}.forward takes no `layout` to attend through",
        source={"class": name},
        drawn=seeded_init.groups,
    )


def plan_of(network: nn.Module) -> ParallelPlan:
    """Return the module's own `parallel_plan` after checking it, or a plan that names only its blocks."""
    plan = getattr(network, "parallel_plan", None) or ParallelPlan(find_blocks(network))
    where = f"{type(network).__name__}.parallel_plan"
    if not isinstance(plan, ParallelPlan):
        raise UsageError(f"{where} is a {type(plan).__name__}; make it a launcher.ParallelPlan.")
    for name in (plan.blocks, plan.embedding, plan.head):
        if name and find(network, name) is None:
            raise UsageError(f"{where} names {name}, and there is no such submodule; correct it.")
    if plan.head and type(find(network, plan.head)) is not nn.Linear:
        raise UsageError(f"{where} has a head that is no nn.Linear; leave it out, and return logits.")
    return plan


def _needs_shape(constructor: Callable[..., Any], args: dict[str, Any]) -> bool:
    return "shape" in inspect.signature(constructor).parameters and "shape" not in args


def _construct(constructor: Callable[..., Any], args: dict[str, Any]) -> nn.Module:
    network = constructor(**args)
    if not isinstance(network, nn.Module) or next(network.parameters(), None) is None:
        raise UsageError(f"model.target gives a {type(network).__name__}; give an nn.Module with parameters.")
    return network


def _call(
    takes_layout: bool, logits: int | None, network: nn.Module, tokens: Tensor, layout: Layout
) -> Tensor:
    """Run the network and check its output. `logits` is the least width, if it must return logits."""
    output = network(tokens, layout=layout) if takes_layout else network(tokens)
    if isinstance(output, Tensor) and output.ndim == 3 and output.shape[-1] >= (logits or 0):
        return output
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    wanted = "hidden states as (batch, tokens, width)"
    if logits:
        wanted = f"logits as (batch, tokens, {logits})"
    raise UsageError(f"{type(network).__name__}.forward returns {found}; return {wanted}.")


def subclass_spec(base: ModelSpec, config: Config) -> ModelSpec:
    """Return the spec of the Decoder subclass that `model.target` names. `base` is the plain decoder's."""
    assert isinstance(base.network, Decoder)
    model, shape = config.model, base.network.shape
    kind = import_callable("model.target", model.target)
    if not (isinstance(kind, type) and issubclass(kind, Decoder)):
        raise UsageError(
            f"model.target={model.target} is no subclass of launcher.Decoder; "
            "for a model that is all your own, add model=custom."
        )
    check_args("model.args", kind, 1, model.args)
    construct = partial(kind, shape, **model.args)
    seeded = SeededInit(construct, config.seed)
    network, sizes, base_sizes = (
        seeded.network,
        parameter_shapes(seeded.network),
        parameter_shapes(base.network),
    )
    untouched = _default_initialised(construct)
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
    obstacle = _why_not_stages(network)
    if obstacle:
        plan = replace(plan, stage=partial(_refuse_stages, f"{kind.__name__} {obstacle}"))
    source = {**base.source, "class": kind.__name__}
    # transformers has no class that computes what this one does, so it is exported without a config.
    spec = replace(
        base, network=network, plan=plan, weights=weights, branches=True, source=source, hf_export=None
    )
    not_drawn = kept | untouched
    spec = replace(spec, drawn=[[name for name in group if name not in not_drawn] for group in seeded.groups])
    return with_moe(spec, shape.active_experts)


def _residual_weights(network: nn.Module, shape: DecoderShape) -> set[str]:
    """Return the weights that write to the residual stream under other names than `o_proj` or `down_proj`.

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
    """Return the parameters of the attention and feed-forward layers, which tensor parallelism splits."""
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


def _default_initialised(construct: partial[Decoder]) -> set[str]:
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
        is_blank = writes.began_empty.get((owner, attribute)) and writes.counts[parameter] <= default_writes
        if is_blank and parameter.ndim in (1, 2, 3):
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
