"""A user's subclass of the built-in decoder, which keeps what it has left alone: first weights and plans."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from launcher.config.schema import Config
from launcher.config.targets import check_args, import_callable
from launcher.errors import UsageError
from launcher.modeling.decoder import Decoder, DecoderShape
from launcher.modeling.seeded_init import SeededInit
from launcher.modeling.spec import ModelSpec, Region, meta_parameters, with_mixture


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
    network, shapes = seeded.network, _shapes(base.network)
    kept = {name for name, size in _shapes(network).items() if shapes.get(name) == size}
    if not (model.path and model.pretrained):
        own, usual = _count_writes(construct), _count_writes(partial(Decoder, shape))
        kept = {name for name in kept if own[name] <= usual[name]}

    def weights(name: str, region: Region) -> Tensor:
        return base.weights(name, region) if name in kept else seeded(name, region)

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
    spec = replace(spec, drawn=[[name for name in group if name not in kept] for group in seeded.groups])
    return with_mixture(spec, shape.active_experts)


def _shapes(network: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}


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


def _count_writes(construct: partial[Decoder]) -> Counter[str]:
    """A parameter that is written to more often than in the decoder has been given values of the user's."""
    with meta_parameters(), _Writes() as writes:
        network = construct()
    return Counter({name: writes.counts[parameter] for name, parameter in network.named_parameters()})


class _Writes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        subject = args[0] if args else kwargs.get("tensor")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "grad_")))
        if isinstance(subject, nn.Parameter) and (in_place or getattr(func, "__self__", None) is Tensor.data):
            self.counts[subject] += 1
        return func(*args, **kwargs)
