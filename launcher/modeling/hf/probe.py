"""Testing a small random copy of a transformers model, to learn which techniques are exact for it."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
import xxhash
from torch import Tensor, nn

from launcher.common.errors import UsageError
from launcher.config.schema import Config
from launcher.data.cache import Cache
from launcher.kernels.attention.tiled import soft_cap
from launcher.modeling.hf import forward as hf_forward
from launcher.modeling.hf.forward import ATTENTION, Inexact
from launcher.modeling.hf.parallel import (
    Ends,
    Forward,
    cut_stage,
    find_ends,
    halve_layers,
    run_stage,
    with_tensor_plan,
)
from launcher.modeling.hf.scans import scanning_layer
from launcher.modeling.moe import is_experts
from launcher.modeling.source import language_config
from launcher.modeling.spec import find_blocks, meta_parameters
from launcher.parallel.context import Layout
from launcher.parallel.plan import ParallelPlan

if TYPE_CHECKING:
    from launcher.modeling.hf.loading import Multimodal

_KERNELS = ("fla", "mamba_ssm", "causal_conv1d", "kernels")  # transformers calls these if they are there

Construct = Callable[[Any, str | None], nn.Module]  # (config, attention implementation) -> model

VOCAB = 64
_DOCUMENTS = (13, 4, 7)
_LAYERS, _HEADS, _NARROW, _WINDOW = 6, 4, 16, 5
_MOST_PARAMETERS = 100_000_000
_TOLERANCE = 2e-4
_FREE_WIDTH = re.compile(
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|dff|d_ff|block_ff_dim"
    r"|(q|kv)_lora_rank|hidden_size_per_layer_input"
)
_MAMBA_NAMES = (  # of the heads, their size, their groups, and their joint width over the model's
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("mamba_num_heads", "mamba_head_dim", "n_groups", "expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)


@dataclass(frozen=True)
class Capabilities:
    """What the probe found out about packing, pipeline stages and tensor parallelism for a model."""

    no_packing_reason: str | None  # as in ModelSpec
    ends: Ends
    stage_obstacle: str | None  # as in ParallelPlan
    splits_exactly: bool  # whether its plan for tensor parallelism, if it has one, is exact


def find_capabilities(
    full_config: Any, construct: Construct, multimodal: "Multimodal | None", config: Config
) -> Capabilities:
    """Probe the model, or return the cached result of an earlier probe.

    A refusal is not cached, since its cause may be a missing package. Nor is a result for remote code.
    """
    settings = language_config(full_config)
    if config.model.trust_remote_code:
        return _probe(settings, construct, multimodal)
    has_tried = False

    def compute() -> dict[str, Any]:
        nonlocal has_tried
        has_tried = True
        return asdict(_probe(settings, construct, multimodal))

    try:
        stored = Cache(config.data.cache_dir).value("probe", _cache_key(full_config), compute)
    except UsageError:
        if has_tried:
            raise
        stored = compute()  # the cache cannot be written, and this much needs none
    return Capabilities(**stored | {"ends": Ends(**stored["ends"])})


def hf_plan(network: Any) -> ParallelPlan:
    """Return a parallel plan that names the model's blocks, embedding and head."""
    names = {module: name for name, module in network.named_modules()}
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UsageError(
            f"The {network.config.model_type} model is not supported: its head is not one Linear."
        )
    return ParallelPlan(find_blocks(network), names[network.get_input_embeddings()], names[head])


def _cache_key(full_config: Any) -> list[Any]:
    """Return all that a probe's result depends on: the config, our code, the model's, and the libraries."""
    ours = Path(__file__).parents[2]
    folders = [ours / "modeling", ours / "parallel", ours / "kernels"]
    folders += [
        Path(inspect.getfile(type(config))).parent for config in (full_config, language_config(full_config))
    ]
    code = xxhash.xxh3_128()
    for folder in folders:
        for file in sorted(folder.rglob("*.py")):
            code.update(file.read_bytes())
    lines = full_config.to_json_string(use_diff=False).splitlines()
    settings = [line for line in lines if '"_name_or_path"' not in line]
    kernels = [name for name in _KERNELS if find_spec(name)]
    return [settings, code.hexdigest(), torch.__version__, transformers.__version__, kernels]


def _probe(settings: Any, construct: Construct, multimodal: "Multimodal | None") -> Capabilities:
    no_packing_reason = find_no_packing_reason(settings, construct)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        tokens = torch.randint(3, VOCAB, (1, 9))
        model, logits = small_copy(settings, construct, [tokens])
        if multimodal:
            multimodal.check_text_only(model, tokens, logits)
        forward: Forward = hf_forward.hidden_states_by_own_attention
        if not no_packing_reason:
            model, forward = _with_our_attention(model, construct), hf_forward.hidden_states
        plan = hf_plan(model)
        ends, obstacle = _probe_stages(model, plan, forward, tokens)
        splits_exactly = not no_packing_reason and _probe_tensor_parallel(model, plan, tokens)
        return Capabilities(no_packing_reason, ends, obstacle, splits_exactly)


def _one_document(tokens: Tensor) -> Layout:
    return Layout.whole(torch.arange(tokens.shape[1])[None])


def _probe_stages(
    model: Any, plan: ParallelPlan, forward: Forward, tokens: Tensor
) -> tuple[Ends, str | None]:
    """Run the model with a stage for each block. Return its `Ends`, and why it cannot be pipelined, if so."""
    name, layout = f"The {model.config.model_type} model", _one_document(tokens)
    expected, count = forward(model, tokens, layout), len(plan.blocks_of(model))
    obstacle = f"{name} hands more than one hidden state from block to block"
    try:
        ends = find_ends(plan, model, lambda: forward(model, tokens, layout))
        hidden, holders = tokens, Counter[str]()
        for index in range(count + 1):
            stage = cut_stage(plan, ends, model, range(index, index + 1), index == 0, index == count)
            holders.update(key for key, _ in stage.named_parameters(remove_duplicate=False))
            hidden = run_stage(forward, stage, hidden, layout)
            if hidden.shape != expected.shape:
                return ends, obstacle
    except Exception:
        return Ends(), obstacle
    if not agree(hidden, expected):
        return ends, obstacle
    ties = holders.keys() - dict(model.named_parameters()).keys() - {f"{plan.head}.weight"}
    if ties or max(holders.values()) > 1:
        return ends, f"{name} has weights that belong to no one block or end"
    return ends, None


def _probe_tensor_parallel(model: Any, plan: ParallelPlan, tokens: Tensor) -> bool:
    """Return False if the model's plan for tensor parallelism gives wrong results on two simulated ranks.

    Sizes that two ranks cannot share count as True, since a later refusal names them.
    """
    moe_layers = (name for name, module in model.named_modules() if any(map(is_experts, module.children())))
    plan = with_tensor_plan(replace(plan, tokenwise=tuple(moe_layers)), model)
    if not plan.tensor_units or any(count % 2 for count in plan.tensor_units.values()):
        return True
    layout, halved = _one_document(tokens), copy.deepcopy(model)
    try:
        halve_layers(plan, halved)
        found = hf_forward.hidden_states(halved, tokens, layout)
    except Exception:
        return False
    return agree(found, hf_forward.hidden_states(model, tokens, layout))


@dataclass
class _Shuffled:
    """A layout whose position i holds token `order[i]` of the sequence."""

    ordered: Layout
    order: Tensor
    is_used: bool = False

    @property
    def positions(self) -> Tensor:
        return self.ordered.positions[:, self.order]

    def attend(self, *qkv: Tensor, **options: Any) -> Tensor:
        self.is_used = True
        return self.ordered.attend(*(x[:, self.order.argsort()] for x in qkv), **options)[:, self.order]

    def scan(self, kernel: Any, sequences: list[Tensor], *weights: Any, **options: Any) -> Tensor:
        self.is_used = True
        in_order = [x[:, self.order.argsort()] for x in sequences]
        return self.ordered.scan(kernel, in_order, *weights, **options)[:, self.order]


def find_no_packing_reason(config: Any, construct: Construct) -> str | None:
    """Return why the model cannot attend through the layout, or None. Refuse one that cannot run at all.

    A small copy reads packed documents with their tokens shuffled, so that only the layout knows their order.
    If its logits equal those of transformers' eager pass on each document alone, then nothing but the layout
    mixes tokens, and packing and context parallelism are exact.
    """
    name = f"The {config.model_type} model"
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        documents = [torch.randint(3, VOCAB, (1, length)) for length in _DOCUMENTS]
        try:
            model, expected = small_copy(config, construct, documents)
            padded = torch.cat([documents[0], torch.zeros_like(documents[1])], dim=1)
            hidden = hf_forward.hidden_states_by_own_attention(model, padded, Layout.whole(padded))
            alone, own = _logits(model, hidden), model(padded, use_cache=False).logits
        except Exception as error:  # any of hundreds of architectures, in sizes that it never saw
            reason = " ".join(str(error).split())[:200]
            raise UsageError(f"{name} is not supported: a small copy of it fails with `{reason}`.") from None
        if not agree(alone, own):
            raise UsageError(f"{name} is not supported: it treats its logits in a way that the loss lacks.")
        if not agree(own[:, : _DOCUMENTS[0]], expected[:, : _DOCUMENTS[0]]):
            raise UsageError(f"{name} is not supported: its tokens see later ones.")
        try:
            _check_packed(model, construct, torch.cat(documents, dim=1), expected)
        except Inexact as error:
            return f"{name} {error}{_dropout_hint(error, config)}"
        except Exception:
            return f"{name} does not work through transformers' attention interface"
    return None


def _check_packed(eager: Any, construct: Construct, tokens: Tensor, expected: Tensor) -> None:
    """Raise Inexact unless shuffled, packed `tokens` give the `expected` logits through the layout."""
    kinds = set(getattr(eager.config, "layer_types", None) or ())
    # Another type, such as sparse attention, could be like one of these on documents as short as the probe's.
    attending = {"full_attention", "sliding_attention", "chunked_attention"}
    others = kinds - attending - {"linear_attention", "conv", "hybrid", "mlp", "moe"}
    if others:
        raise Inexact(f"has layers of the type {min(others)}")
    model = _with_our_attention(eager, construct)
    positions = torch.cat([torch.arange(length) for length in _DOCUMENTS])[None]
    layout: Any = _Shuffled(Layout.whole(positions), torch.randperm(tokens.shape[1]))
    found = _logits(model, hf_forward.hidden_states(model, tokens[:, layout.order], layout))
    if not layout.is_used:
        raise Inexact("does not attend through transformers' attention interface")
    if not agree(found, expected[:, layout.order]):
        raise Inexact("mixes or places tokens by more than causal attention, known scans and position ids")
    hf_forward.hidden_states(model.train(), tokens[:, layout.order], layout)  # dropout shows only now
    layer = scanning_layer(model)
    if layer and _leaks(model, tokens[:, layout.order], layout):
        raise Inexact(f"carries a state from one document to the next in its {layer} layers")


def _with_our_attention(eager: Any, construct: Construct) -> Any:
    model = construct(copy.deepcopy(eager.config), ATTENTION).eval()
    model.load_state_dict(eager.state_dict())
    hf_forward.route_through_layout(model)
    return model


def _leaks(model: Any, tokens: Tensor, layout: Any) -> bool:
    """Return True if a NaN in the first document reaches the later ones.

    A leaked state that decays quickly could hide below any tolerance, but a NaN does not decay.
    """
    is_first = layout.order < _DOCUMENTS[0]

    def spoil(module: nn.Module, args: Any, embedded: Tensor) -> Tensor:
        return embedded.masked_fill(is_first[:, None], torch.nan)

    with model.get_input_embeddings().register_forward_hook(spoil):
        return bool(hf_forward.hidden_states(model, tokens, layout)[:, ~is_first].isnan().any())


def _logits(model: Any, hidden: Tensor) -> Tensor:
    scale, cap = hf_forward.logit_treatment(model.config)
    return soft_cap(model.get_output_embeddings()(hidden) * scale, cap)


def _dropout_hint(error: Inexact, config: Any) -> str:
    keys = [key for key, value in vars(config).items() if re.search("att.*drop", key) and value]
    if keys and "dropout" in str(error):
        return f" (model.overrides.{keys[0]}=0.0 turns it off)"
    return ""


def small_copy(config: Any, construct: Construct, documents: list[Tensor]) -> tuple[Any, Tensor]:
    """Return a small random model of the same architecture, and its logits on each document alone.

    A change of size can break a rule of the architecture, so the smallest copy that runs is taken. If none
    does, the error is that of the least changed one that was tried.
    """
    failure: Exception = ValueError("its config has sizes under unknown names")
    for kept, head_size in _sizes(config):
        try:
            model = _random_model(_shrunken(config, kept, head_size), construct)
            if model is not None:
                return model, torch.cat([model(x, use_cache=False).logits for x in documents], dim=1)
        except Exception as error:  # any of hundreds of architectures, in sizes that it never saw
            failure = error
    raise failure


def agree(found: Tensor, expected: Tensor) -> bool:
    limit = _TOLERANCE * expected.abs().max()
    return found.shape == expected.shape and bool((found - expected).abs().max() <= limit)


def _sizes(config: Any) -> Iterator[tuple[tuple[int, ...], int | None]]:
    """Yield the layers to keep and the head size to try, smallest first. None keeps the model's width."""
    depths = dict.fromkeys([_some_layers(config), tuple(range(config.num_hidden_layers))])
    heads = _model_wide(config, "num_attention_heads")
    own_size = _model_wide(config, "hidden_size") // heads if type(heads) is int else None
    for head_size in dict.fromkeys([_NARROW, own_size, None]):
        yield from ((kept, head_size) for kept in depths)


def _some_layers(config: Any) -> tuple[int, ...]:
    """Choose a few layers: the first and the last of each type, and then the earliest others."""
    layers = range(config.num_hidden_layers)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    kept: set[int] = set()
    for order in (layers, layers[::-1]):
        kept.update({kinds[index]: index for index in order}.values())
    for index in layers:
        if len(kept) < _LAYERS:
            kept.add(index)
    return tuple(sorted(kept))


def _shrunken(config: Any, kept: tuple[int, ...], head_size: int | None) -> Any:
    small, layers = copy.deepcopy(config), config.num_hidden_layers
    own = config.to_dict().get("per_layer_config")  # the keys in which some layers differ from the rest
    if own:
        small.per_layer_config = None
    for key, value in vars(config).items():
        if isinstance(value, list) and len(value) == layers:
            setattr(small, key, [_shrunken_value(key, value[index]) for index in kept])
        elif type(value) is int:
            setattr(small, key, _shrunken_value(key, value))
    small.vocab_size = VOCAB
    small._experts_implementation = "eager"  # grouped matmuls want widths that 16 bytes divide
    if small.num_hidden_layers != len(kept):
        small.num_hidden_layers = len(kept)
    sharing = getattr(config, "num_kv_shared_layers", 0)  # the last layers
    if sharing:
        small.num_kv_shared_layers = sum(index >= layers - sharing for index in kept)
    if head_size:
        small.hidden_size = _HEADS * head_size
        _narrow_scans(small)
    if own:
        small.per_layer_config = {
            kept.index(int(index)): {key: _shrunken_value(key, value) for key, value in keys.items()}
            for index, keys in own.items()
            if int(index) in kept
        }
    elif head_size:
        _narrow_attention(small)
    return small


def _shrunken_value(key: str, value: Any) -> Any:
    if type(value) is not int or value <= 0:
        return value
    if key in ("sliding_window", "attention_chunk_size"):
        return _WINDOW
    if key in ("chunk_size", "mamba_chunk_size"):
        return min(value, 8)
    if key.endswith("token_id"):
        return min(value, 2)
    if key == "vocab_size_per_layer_input":
        return VOCAB
    if _FREE_WIDTH.fullmatch(key):
        return _NARROW
    return value


def _narrow_attention(small: Any) -> None:
    heads, kv_heads = _model_wide(small, "num_attention_heads"), _model_wide(small, "num_key_value_heads")
    if not heads:
        return
    small.num_attention_heads = _HEADS
    if kv_heads == heads:
        small.num_key_value_heads = _HEADS
    elif kv_heads:
        small.num_key_value_heads = min(kv_heads, 2)


def _narrow_scans(small: Any) -> None:
    for names in _MAMBA_NAMES:
        if all(name in vars(small) for name in names):
            heads, head_size, groups, expand = names
            width = int(small.hidden_size * getattr(small, expand))
            setattr(small, heads, _HEADS)
            setattr(small, head_size, width // _HEADS)
            setattr(small, groups, min(getattr(small, groups), 2))
            if getattr(small, "mamba_d_ssm", None):
                small.mamba_d_ssm = width
    if "linear_num_key_heads" in vars(small):
        repeats = small.linear_num_value_heads // small.linear_num_key_heads
        small.linear_num_key_heads, small.linear_num_value_heads = 2, 2 * repeats


def _model_wide(config: Any, key: str) -> Any:
    """Return the config's model-wide value of a key, also where some layers have another."""
    if key in vars(config):
        return vars(config)[key]
    return getattr(config, key, None)


def _random_model(small: Any, construct: Construct) -> nn.Module | None:
    """Build the model with random weights, or return None if it would be too large."""
    with meta_parameters():
        size = sum(p.numel() for p in construct(small, "eager").parameters())
    if size > _MOST_PARAMETERS:
        return None
    model = construct(small, "eager").eval()
    for name, parameter in model.named_parameters():  # a zero gate or a faint branch would hide what it does
        if parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        # Some models leave the scale of the scores to this weight, and sharp attention magnifies rounding.
        if name.endswith("q_norm.weight"):
            parameter.mul_(0.2)
    return model
