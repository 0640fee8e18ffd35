"""Reading slices of the tensors in a model's weight files. fp8 and MXFP4 weights are dequantised."""

import json
import math
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.data.remote.models import WEIGHT_SUFFIXES, file_names
from launcher.data.remote.repository import Repository
from launcher.modeling.spec import Region, full_region

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_OF_ONE_RANK = "shard-?????-model-?????-of-?????.safetensors"
# What torch.compile, DDP, FSDP and activation checkpointing add to the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.")

# A stored key -> the parameter's name, and (expert, part) if it is one expert's piece of that parameter.
Rename = Callable[[str], tuple[str, tuple[int, int] | None]]
Kind = Literal["float", "fp8", "integer"]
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


class Readable(Protocol):
    """A tensor that can be read in parts."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, region: Region) -> Tensor:
        """Return that part in fp32. Dimensions that the region leaves out are read whole."""


@dataclass(frozen=True)
class Stored:
    """A tensor in a weight file. Each read maps the file, copies a part, and releases the file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    kind: Kind
    unpickled: Tensor | None = field(default=None, compare=False)  # of a .bin file, and mapped from it

    def read(self, region: Region) -> Tensor:
        return self.read_raw(region, torch.float32)

    def read_raw(self, region: Region, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of that part, in the file's own dtype unless another is given."""
        if self.unpickled is not None:
            return self.unpickled[region].to(dtype or self.unpickled.dtype, copy=True)
        with safe_open(self.file, "pt") as file:
            part = file.get_slice(self.key)[region] if region else file.get_tensor(self.key)
            return part.to(dtype or part.dtype, copy=True)


def find_weights(repository: Repository, names: tuple[str, ...]) -> Path | None:
    """Return the first of the named files that the repository has."""
    if repository.commit:  # without a network, the hub cannot say that it lacks the others
        cached = [name for name in names if "safetensors" in name and (repository.folder / name).exists()]
        names = (*cached, *names)
    return next(filter(None, map(repository.file, names)), None)


def read_index(file: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
    return dict(json.loads(file.read_bytes())["weight_map"])


def list_tensors(repository: Repository, names: tuple[str, ...]) -> dict[str, Stored]:
    """Return the tensors of the first of those files that exists, or of the shards that it is an index of."""
    if names == WEIGHT_FILES and any(repository.folder.glob(_OF_ONE_RANK)):  # transformers prefers these
        raise UsageError(
            f"{repository.name} holds a distributed checkpoint of transformers, with a file for each rank. "
            "Load it there once, and save it whole to another folder with save_pretrained."
        )
    first = find_weights(repository, names)
    if not first:
        others = [name for name in file_names(repository) or () if name.endswith(WEIGHT_SUFFIXES)]
        has = f" It has {others[0]}, which transformers does not load either." if others else ""
        raise UsageError(
            f"{repository.name} has no {names[0]}.{has} Fetch the weights, or save them with "
            "save_pretrained. model.pretrained=false starts from the config alone."
        )
    files = [first]
    if first.name.endswith(".index.json"):
        files = []
        for name in sorted(set(read_index(first).values())):
            shard = repository.file(name)
            if not shard:
                raise UsageError(f"{repository.name} has no {name}, which its index names; fetch it.")
            files.append(shard)
    return {_WRAPPERS.sub("", stored.key): stored for file in files for stored in _tensors_in(file)}


def _tensors_in(path: Path) -> list[Stored]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            keys = file.keys()
            parts = {key: file.get_slice(key) for key in keys}
            return [Stored(path, key, tuple(x.get_shape()), _kind(x.get_dtype())) for key, x in parts.items()]
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return [
        Stored(path, key, tuple(value.shape), _kind(str(value.dtype)), value.detach())
        for key, value in content.items()
        if isinstance(value, Tensor)
    ]


def _kind(dtype: str) -> Kind:
    """Classify a dtype, which may be spelt as by safetensors or as by torch."""
    if dtype.startswith(("F8", "torch.float8")):
        return "fp8"
    return "float" if dtype.startswith(("F", "BF")) or "float" in dtype else "integer"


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
        scales_key = f"{key.removesuffix('blocks')}scales"
        if key.endswith("_blocks") and scales_key in stored:
            tensors[key.removesuffix("_blocks")] = Mxfp4(values, stored[scales_key], name)
            del tensors[key], tensors[scales_key]
        elif values.kind == "fp8" and len(values.shape) > 1 and "scale" not in key.rpartition(".")[2]:
            scales_key = next((other for other in _scale_keys(key) if other in stored), "")
            if scales_key:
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

    shape: tuple[int, ...]
    values: Stored
    scales: Stored
    grid: tuple[int, ...]  # the number of blocks along each dimension
    block: tuple[int, ...]

    def read(self, region: Region) -> Tensor:
        region = full_region(self.shape, region)
        scales = _read_scales(self.scales, ()).reshape(self.grid)
        for dim, (part, size) in enumerate(zip(region, self.block, strict=True)):
            if self.grid[dim] > 1:
                scales = scales.index_select(dim, torch.arange(part.start, part.stop) // size)
        return self.values.read(region).mul_(scales)


class Mxfp4:
    """Experts' MXFP4 weights, read as (experts, in, out) and stored as (experts, out, blocks of 32 inputs).

    Each byte holds two values, the first in its low bits. Each block has a power of two as its scale.
    """

    def __init__(self, blocks: Stored, scales: Stored, name: str) -> None:
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
            raise _unsupported(name, f"{blocks.key} in another layout than gpt-oss's MXFP4")
        experts, outputs, count = scales.shape
        self.blocks, self.scales, self.shape = blocks, scales, (experts, count * _MX_BLOCK, outputs)

    def read(self, region: Region) -> Tensor:
        experts, inputs, outputs = full_region(self.shape, region)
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


def _fp8(values: Stored, scales: Stored, stated_block: list[int] | None, name: str) -> Fp8:
    """Pair fp8 values with their scales, and work out the size of a block."""
    shape = values.shape
    grid = (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
    if len(grid) == len(shape):
        blocks = [tuple(size // count for size, count in zip(shape, grid, strict=True))]
        if stated_block:
            blocks.insert(0, (*[1] * (len(shape) - len(stated_block)), *stated_block))
        for block in blocks:
            if all(block) and grid == tuple(math.ceil(n / k) for n, k in zip(shape, block, strict=True)):
                return Fp8(shape, values, scales, grid, block)
    raise UsageError(
        f"{name} has {scales.key} as {scales.shape}, which does not fit a weight of {shape}; correct "
        "weight_block_size in the quantization_config of its config.json."
    )


def _unsupported(name: str, method: str) -> UsageError:
    return UsageError(
        f"{name} is quantised with {method}, and only fp8 and MXFP4 weights can be read. Use its "
        "unquantised release: as model.path, or as model.base if model.path is an adapter."
    )
