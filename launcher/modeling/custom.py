"""The spec of a user's own module. docs/models.md has the contract."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.config.targets import check_args, import_callable
from launcher.modeling.decoder import Decoder
from launcher.modeling.seeded_init import SeededInit
from launcher.modeling.spec import ModelSpec, find_blocks
from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan, find


def custom_spec(config: Config, vocab_size: int) -> ModelSpec:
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
        own_mixing=None if takes_layout else f"{name}.forward takes no `layout` to attend through",
        identity={"class": name},
        drawn=seeded_init.groups,
    )


def plan_of(network: nn.Module) -> ParallelPlan:
    """The module's own `parallel_plan`, or one that knows only its blocks."""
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
    output = network(tokens, layout=layout) if takes_layout else network(tokens)
    if isinstance(output, Tensor) and output.ndim == 3 and output.shape[-1] >= (logits or 0):
        return output
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    wanted = "hidden states as (rows, columns, width)"
    if logits:
        wanted = f"logits as (rows, columns, {logits})"
    raise UsageError(f"{type(network).__name__}.forward returns {found}; return {wanted}.")
