"""The names of a transformers model's weights, in its files and once it is loaded."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from launcher.common.errors import UsageError
from launcher.modeling.stored import Rename


def renamer(network: Any, *parts: str) -> Rename:
    """transformers' own table of the names that a model's weights have had. `parts` limits it to modules."""
    renamings, converters = _conversions(network)
    present, prefix = network.state_dict(), network.base_model_prefix
    if parts:
        inside = tuple(f"{part}." for part in parts)
        present = {name: tensor for name, tensor in present.items() if name.startswith(inside)}

    def rename(key: str) -> tuple[str, tuple[int, int] | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, present)
        if name not in present:
            return key, None
        if pattern is None:
            return name, None
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            raise UsageError(
                f"transformers rearranges {key} as it loads it, which cannot be done by slices; load the "
                "model once, and save it with save_pretrained(folder, save_original_format=False)."
            )
        return name, (int(re.findall(r"\.(\d+)\.", key)[-1]), converter.source_patterns.index(pattern))

    return rename


def outside_of(model: Any, *parts: str) -> Callable[[str], bool]:
    """Return a test of whether a stored key belongs to none of those modules of the model."""
    renamings, converters = _conversions(model)
    inside, present = tuple(f"{part}." for part in parts), model.state_dict()

    def is_outside(key: str) -> bool:
        name, _ = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, present)
        return not name.startswith(inside)

    return is_outside


def kept_in_fp32(model: Any) -> dict[torch.dtype, tuple[str, ...]]:
    """Return, by dtype, patterns of the names that transformers loads in fp32 all the same."""
    always = tuple(model._keep_in_fp32_modules_strict or ())
    return {torch.bfloat16: always, torch.float16: (*always, *(model._keep_in_fp32_modules or ()))}


def _conversions(network: Any) -> tuple[list[Any], list[Any]]:
    table = get_model_conversion_mapping(network)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    return renamings, [entry for entry in table if isinstance(entry, loading.WeightConverter)]


def as_published(network: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Under the names that `save_pretrained` gives, which are those that other programs read."""
    return loading.revert_weight_conversion(network, {name: tensor})
