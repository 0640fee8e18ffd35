"""The tensors in a model's files, read by the slice: a rank maps a file, copies its part and lets go."""

import json
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.data.remote.models import WEIGHT_SUFFIXES, file_names
from launcher.data.remote.repository import Repository
from launcher.modeling.spec import Region

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_OF_ONE_RANK = "shard-?????-model-?????-of-?????.safetensors"
# What torch.compile, DDP, FSDP and activation checkpointing add to the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.")

# A stored key -> the parameter's name, and (expert, part) if it is a piece of a stack of experts.
Rename = Callable[[str], tuple[str, tuple[int, int] | None]]
Kind = Literal["float", "fp8", "integer"]


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, region: Region) -> Tensor:
        """Return that part in fp32. Dimensions that the region leaves out are read whole."""


@dataclass(frozen=True)
class Stored:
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


def whole_region(shape: tuple[int, ...], region: Region = ()) -> Region:
    """Return the region with a start and a stop in every dimension."""
    parts = (*region, *[slice(None)] * (len(shape) - len(region)))
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(parts, shape, strict=True))


def find_weights(repository: Repository, names: tuple[str, ...]) -> Path | None:
    """Return the first of those files that the folder has."""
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
            if not (shard := repository.file(name)):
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
    """`dtype` is spelt as by safetensors or by torch."""
    if dtype.startswith(("F8", "torch.float8")):
        return "fp8"
    return "float" if dtype.startswith(("F", "BF")) or "float" in dtype else "integer"
