"""Reading fp8 and MXFP4 checkpoints as the weights that they stand for. Other formats are refused."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.modeling.spec import Region
from launcher.modeling.stored import Readable, Stored, whole_region

Json = dict[str, Any]

QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")  # of config.json
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1; a fourth bit is the sign
_MX_BLOCK = 32
# Scales of activations and of the KV cache. They matter only to a kernel that computes in 8 bits.
_RUNTIME_SCALE = re.compile(r"[._](input_scale(_ub)?|activation_scale|qscale_act|(k|v|kv)_scale)$")
# Formats that a tensor's name gives away, where no config names them.
_BY_ENDING = {
    ".qweight": "GPTQ or AWQ",
    ".SCB": "bitsandbytes",
    ".absmax": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_2": "NVFP4",
    ".trellis": "EXL3",
    ".q_weight": "EXL2",
}


def find_quantization(config: Json, modelopt: Json, name: str) -> Json:
    """Return the settings of a format that can be read, or none for plain weights.

    `config` is config.json, and `modelopt` is NVIDIA's hf_quant_config.json.
    """
    places = (config, config.get("text_config") or {}, modelopt)
    stated = [place[key] for place in places for key in QUANTIZATION_KEYS if place.get(key)]
    if not stated:
        return {}
    settings = stated[0] if isinstance(stated[0], dict) else {"quant_method": stated[0]}
    method = settings.get("quant_algo") or settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if not method:
        method = "MLX" if config.get("quantization") else "a method that its config does not name"
    if str(method).lower() not in ("fp8", "mxfp4"):
        raise _unsupported(name, method)
    return settings


def dequantized(stored: dict[str, Stored], settings: Json, name: str) -> dict[str, Readable]:
    """Return the tensors with each quantised weight and its scales joined into one."""
    for ending, method in _BY_ENDING.items():
        if any(key.endswith(ending) for key in stored):
            raise _unsupported(name, method)
    tensors: dict[str, Readable] = dict(stored)
    for key, values in stored.items():
        if key.endswith("_blocks") and (scales_key := f"{key.removesuffix('blocks')}scales") in stored:
            tensors[key.removesuffix("_blocks")] = _mxfp4(values, stored[scales_key], name)
            del tensors[key], tensors[scales_key]
        elif values.kind == "fp8" and len(values.shape) > 1 and not _is_scale(key):
            if scales_key := next((other for other in _scale_keys(key) if other in stored), ""):
                tensors[key] = _fp8(values, stored[scales_key], settings.get("weight_block_size"), name)
                del tensors[scales_key]
            elif settings:
                raise UsageError(f"{name} has {key} in fp8 without its scales; fetch the whole model again.")
        elif values.kind == "integer" and key.endswith(".weight"):
            raise _unsupported(name, f"integers, as in {key}")
    if settings or len(tensors) < len(stored):
        return {key: tensor for key, tensor in tensors.items() if not _RUNTIME_SCALE.search(key)}
    return tensors


@dataclass(frozen=True)
class Fp8:
    """Values in fp8, with a scale for each block of them. The last block of a dimension may be smaller."""

    values: Stored
    scales: Stored
    grid: tuple[int, ...]  # the number of blocks along each dimension
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, region: Region) -> Tensor:
        region = whole_region(self.shape, region)
        scales = _read_scales(self.scales, ()).reshape(self.grid)
        for dim, (part, size) in enumerate(zip(region, self.block, strict=True)):
            if self.grid[dim] > 1:
                scales = scales.index_select(dim, torch.arange(part.start, part.stop) // size)
        return self.values.read(region).mul_(scales)


@dataclass(frozen=True)
class Mxfp4:
    """A stack of experts as (experts, in, out), which is stored as (experts, out, blocks of 32 inputs).

    Each byte holds two values, the first in its low bits. Each block has a power of two as its scale.
    """

    blocks: Stored
    scales: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * _MX_BLOCK, outputs

    def read(self, region: Region) -> Tensor:
        experts, inputs, outputs = whole_region(self.shape, region)
        blocks = slice(inputs.start // _MX_BLOCK, -(-inputs.stop // _MX_BLOCK))
        skipped = blocks.start * _MX_BLOCK
        table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)])
        result = torch.empty([part.stop - part.start for part in (experts, inputs, outputs)])
        for expert, out in enumerate(result, experts.start):  # one at a time, since indices are large
            part = (slice(expert, expert + 1), outputs, blocks)
            packed = self.blocks.read_raw(part)[0]
            codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
            values = table[codes.int()] * _read_scales(self.scales, part)[0, ..., None]
            out.copy_(values.flatten(1)[:, inputs.start - skipped : inputs.stop - skipped].T)
        return result


def _read_scales(scales: Stored, region: Region) -> Tensor:
    """Return scales in fp32. A byte is a biased exponent."""
    values = scales.read_raw(region)
    return (values.float() - 127).exp2() if values.dtype == torch.uint8 else values.float()


def _scale_keys(key: str) -> list[str]:
    """Return the names that releases give to a weight's scales. All of them multiply it."""
    module = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"]


def _is_scale(key: str) -> bool:
    return "scale" in key.rpartition(".")[2]


def _fp8(values: Stored, scales: Stored, stated_block: list[int] | None, name: str) -> Fp8:
    shape = values.shape
    grid = (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
    if len(grid) == len(shape):
        blocks = [tuple(size // count for size, count in zip(shape, grid, strict=True))]
        if stated_block:
            blocks.insert(0, (*[1] * (len(shape) - len(stated_block)), *stated_block))
        for block in blocks:
            if all(block) and grid == tuple(
                -(-size // step) for size, step in zip(shape, block, strict=True)
            ):
                return Fp8(values, scales, grid, block)
    raise UsageError(
        f"{name} has {scales.key} as {scales.shape}, which does not fit a weight of {shape}; correct "
        "weight_block_size in the quantization_config of its config.json."
    )


def _mxfp4(blocks: Stored, scales: Stored, name: str) -> Mxfp4:
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
        raise _unsupported(name, f"{blocks.key} in another layout than gpt-oss's MXFP4")
    return Mxfp4(blocks, scales)


def _unsupported(name: str, method: str) -> UsageError:
    return UsageError(
        f"{name} is quantised with {method}, and only fp8 and MXFP4 weights can be read. Use its "
        "unquantised release: as model.path, or as model.base if model.path is an adapter."
    )
