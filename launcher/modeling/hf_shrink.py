"""A random copy of a transformers model that is small enough to try things on, and has the same rules."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from launcher.modeling.spec import meta_parameters

Construct = Callable[[Any, str | None], nn.Module]  # (config, attention implementation) -> model

VOCAB = 64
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


def small_copy(config: Any, construct: Construct, documents: list[Tensor]) -> tuple[Any, Tensor]:
    """With its logits on each document alone.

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
    """The layers to keep and the size of a head. With no such size, the copy keeps the model's width."""
    depths = dict.fromkeys([_some_layers(config), tuple(range(config.num_hidden_layers))])
    own_size = None
    if type(heads := _plain(config, "num_attention_heads")) is int:
        own_size = _plain(config, "hidden_size") // heads
    for head_size in dict.fromkeys([_NARROW, own_size, None]):
        yield from ((kept, head_size) for kept in depths)


def _some_layers(config: Any) -> tuple[int, ...]:
    """The first and the last of each type, and then the earliest."""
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
    small._experts_implementation = "eager"  # grouped products want widths that 16 bytes divide
    if small.num_hidden_layers != len(kept):
        small.num_hidden_layers = len(kept)
    if sharing := getattr(config, "num_kv_shared_layers", 0):  # the last ones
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
    heads, kv_heads = _plain(small, "num_attention_heads"), _plain(small, "num_key_value_heads")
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


def _plain(config: Any, key: str) -> Any:
    """The model's value, also where some layers have another."""
    if key in vars(config):
        return vars(config)[key]
    return getattr(config, key, None)


def _random_model(small: Any, construct: Construct) -> nn.Module | None:
    """None if it would be too large."""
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
