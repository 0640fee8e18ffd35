"""Published weights, read by the slice: a rank maps a file, copies its part and lets go."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from launcher.errors import UsageError
from launcher.modeling.growth import Grown, grown_dim
from launcher.modeling.source import ModelFolder, language_config
from launcher.modeling.spec import Region, canonical_names, sample_region
from launcher.storage.inputs import BUFFERS_FILE

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"

# A stored key -> the parameter's name, and (expert, part) if it is a piece of a stack of experts.
Rename = Callable[[str], tuple[str, tuple[int, int] | None]]


@dataclass(frozen=True)
class _Stored:
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self, region: Region) -> Tensor:
        with safe_open(self.file, "pt") as file:
            if not region:
                return file.get_tensor(self.key).to(torch.float32, copy=True)
            return file.get_slice(self.key)[region].to(torch.float32, copy=True)


@dataclass(frozen=True)
class _Stack:
    """One parameter for all experts, each of which is stored as matrices that lie one below the other."""

    experts: list[list[_Stored]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = {(sum(part.shape[0] for part in parts), *parts[0].shape[1:]) for parts in self.experts}
        return (len(self.experts), *min(shapes))

    def read(self, region: Region) -> Tensor:
        matrices = (
            torch.cat([part.read((slice(None), *region[2:])) for part in parts])[region[1]]
            for parts in self.experts[region[0]]
        )
        return torch.stack(list(matrices))


class Pretrained:
    """The files are opened on first use: a run that goes on from its own checkpoint needs none of them."""

    def __init__(self, source: ModelFolder, network: nn.Module, rename: Rename) -> None:
        self.source, self.rename = source, rename
        self.first_names = canonical_names(network)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}

    def __call__(self, name: str, region: Region) -> Tensor:
        return self.tensors[name].read(region)

    @cached_property
    def tensors(self) -> dict[str, _Stored | _Stack | Grown]:
        found: dict[str, _Stored | _Stack] = {}
        pieces: dict[str, dict[int, list[_Stored]]] = defaultdict(lambda: defaultdict(list))
        named = [(*self.rename(stored.key), stored) for stored in self._list()]
        for name, place, stored in sorted(named, key=lambda entry: entry[1] or ()):
            if place:
                pieces[name][place[0]].append(stored)
            else:
                found[name] = stored
        found |= {name: _Stack(list(experts.values())) for name, experts in pieces.items()}

        for name, first in self.first_names.items():
            if name != first and name in found:
                self._check_tie(name, found.setdefault(first, found[name]), found[name])
        return {**found, **{name: self._fitted(name, found.get(name)) for name in self.first_names.values()}}

    def read_buffers(self, names: Collection[str]) -> dict[str, Tensor]:
        """Return those of the named buffers that the files hold."""
        if (kept := self.source.folder / BUFFERS_FILE).exists():
            return {name: buffer for name, buffer in load_file(kept).items() if name in names}
        return {name: self(name, ()) for name in names if name in self.tensors}

    def unused(self) -> Iterator[tuple[str, Tensor]]:
        """What the files hold beside the network's weights, as it is stored."""
        for stored in self._list():
            if self.rename(stored.key)[0] not in self.shapes:
                with safe_open(stored.file, "pt") as file:
                    yield stored.key, file.get_tensor(stored.key).clone()

    def _fitted(self, name: str, stored: _Stored | _Stack | None) -> _Stored | _Stack | Grown:
        source, shape = self.source, self.shapes[name]
        has, cure = "lacks it", "Use the config that the weights were saved with, or model.pretrained=false."
        if stored is not None:
            if stored.shape == shape:
                return stored
            if grown_dim(stored.shape, shape, self.stated_vocab_size) == 0:
                return Grown(stored.read, shape, 0, self.stated_vocab_size)
            has = f"has it as {stored.shape}"
            if (
                "vocab_size" in source.model.overrides
                and stored.shape[0] != self.stated_vocab_size <= shape[0]
            ):
                cure = f"model.overrides.vocab_size resizes nothing. {source.model.vocabulary_cure}"
        raise UsageError(f"The model needs {name} as {shape}, and {source.name} {has}. {cure}")

    @cached_property
    def stated_vocab_size(self) -> int:
        return getattr(language_config(self.source.config()), "vocab_size", 0)

    def _check_tie(self, name: str, first: _Stored | _Stack, second: _Stored | _Stack) -> None:
        region = sample_region(first.shape)
        if first.shape != second.shape or not first.read(region).equal(second.read(region)):
            raise UsageError(
                f"The config of {self.source.name} ties {name} to {self.first_names[name]}, and its weights "
                "differ; add model.overrides.tie_word_embeddings=false."
            )

    def _list(self) -> list[_Stored]:
        source, entries = self.source, []
        if (source.folder / BUFFERS_FILE).exists():
            raise UsageError(
                "This needs weights of the base model that the run does not hold, and that model's folder is "
                "gone. Set model.path to a copy of it."
            )
        with source.explained():
            names = {_SINGLE}
            # Without a network, the hub cannot say that it has no single file.
            is_sharded = (source.folder / _INDEX).exists() and not (source.folder / _SINGLE).exists()
            if (is_sharded or not source.file(_SINGLE)) and (index := source.file(_INDEX)):
                names = set(json.loads(index.read_bytes())["weight_map"].values())
            for name in sorted(names):
                if not (path := source.file(name)):
                    raise UsageError(
                        f"{source.name} has no {name}; fetch it, or save the weights as safetensors with "
                        "save_pretrained. model.pretrained=false starts from the config alone."
                    )
                with safe_open(path, "pt") as file:
                    keys = file.keys()
                    entries += [_Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in keys]
        return entries
