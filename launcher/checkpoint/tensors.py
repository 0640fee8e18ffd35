"""Tensors to and from DCP files, reading nothing that could run code."""

import io
import pickle
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from launcher.checkpoint.manifest import Entries
from launcher.checkpoint.streams import DiskWriter, Downloads, Uploader, ranges
from launcher.checkpoint.wrapped import reading_wrapped_weights
from launcher.common import progress
from launcher.common.errors import LauncherError, RunError, UsageError
from launcher.parallel.mesh import plain
from launcher.storage.files import Location
from launcher.storage.remote import RemotePath

Tree = dict[str, Any]  # tensors, in nested dictionaries

_DCP = "torch.distributed.checkpoint"
_METADATA_CLASSES = {
    f"{_DCP}.filesystem": {"_StorageInfo"},
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # its module differs between Pythons
            return PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class _RegionPlanner(dcp.DefaultLoadPlanner):
    """Loads the given pieces into one tensor that is a part of the stored one."""

    def __init__(self, items: list[dcp.ReadItem], part: Tensor) -> None:
        super().__init__()
        self.items, self.part = items, part

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self.items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.part


class Reader(dcp.FileSystemReader):
    """DCP's own reader gives `.metadata` to unrestricted pickle. It reads tensors with `weights_only`."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder if isinstance(folder, Path) else "")
        self.folder = folder
        try:
            self.metadata: Metadata = _MetadataUnpickler(io.BytesIO(_metadata_of(folder))).load()
            entries = self.metadata.state_dict_metadata
            if any("/" in item.relative_path for item in self.metadata.storage_data.values()):
                raise pickle.UnpicklingError("it points outside the checkpoint")
        except (pickle.UnpicklingError, AttributeError, EOFError, TypeError, ValueError) as error:
            raise UsageError(
                f"{folder}/.metadata is not plain DCP metadata and is not opened: {error}."
            ) from None
        self.tensors = {
            key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)
        }

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        if isinstance(self.folder, Path):
            return super().read_data(plan, planner)
        for name, start, end, items in ranges(plan.items, self.storage_data):
            self.fs = Downloads(self.folder, name, start, end)
            super().read_data(replace(plan, items=items), planner).wait()
        return super().read_data(replace(plan, items=[]), planner)

    def load(self, tree: Tree) -> None:
        """Fill this rank's part of each tensor, with no traffic between ranks."""
        flat = flatten(map_tensors(plain, tree))
        for key, tensor in flat.items():  # DCP would convert another dtype without a word
            stored = self.tensors.get(key)
            if stored is None or (stored.size, stored.properties.dtype) != (tensor.shape, tensor.dtype):
                has = (
                    "lacks it" if stored is None else f"has {tuple(stored.size)} in {stored.properties.dtype}"
                )
                raise UsageError(
                    f"The model needs {key} as {tuple(tensor.shape)} in {tensor.dtype}, "
                    f"and {self.folder} {has}; use the model that it was trained with."
                )
        self._load(flat)

    def read_region(self, key: str, region: tuple[slice, ...]) -> Tensor:
        """Return a part of a stored tensor, reading only the shards that it overlaps."""
        stored = self.tensors.get(key)
        if stored is None:
            raise UsageError(f"The model needs {key}, and {self.folder} lacks it.")
        part = torch.empty([piece.stop - piece.start for piece in region], dtype=stored.properties.dtype)
        chunk = ChunkStorageMetadata(torch.Size(piece.start for piece in region), part.shape)
        self._load({key: part}, _RegionPlanner(create_read_items_for_chunk_list(key, stored, [chunk]), part))
        return part

    def _load(self, flat: dict[str, Tensor], planner: dcp.LoadPlanner | None = None) -> None:
        try:
            with warnings.catch_warnings(), reading_wrapped_weights(), progress.working():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(flat, storage_reader=self, planner=planner, no_dist=True)
        except CheckpointException as error:  # which is no Exception
            raise RunError(f"{self.folder} cannot be loaded: {_first_cause(error)}") from error


def _metadata_of(folder: Location) -> bytes:
    if isinstance(folder, Path):
        return (folder / ".metadata").read_bytes()
    if ".metadata" not in folder.downloaded:
        folder.downloaded[".metadata"] = (folder / ".metadata").read_bytes()
    return folder.downloaded[".metadata"]


def write(tree: Tree, folder: Location, group: dist.ProcessGroup) -> Entries:
    """Write and sync, and return what this rank uploaded. Collective: if one rank fails, all raise."""
    writer = Uploader(folder) if isinstance(folder, RemotePath) else DiskWriter(folder)
    try:
        with progress.working():
            dcp.save(tree, storage_writer=writer, process_group=group)
    except CheckpointException as error:
        raise OSError(_first_cause(error)) from error
    return writer.uploaded


def flatten(tree: Tree, prefix: str = "") -> dict[str, Tensor]:
    """Under the keys that DCP gives them."""
    flat: dict[str, Tensor] = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    return {key: map_tensors(function, v) if isinstance(v, dict) else function(v) for key, v in tree.items()}


def _first_cause(error: CheckpointException) -> str:
    """Raises it, if it is one of ours."""
    cause, _ = next(iter(error.failures.values()))
    if isinstance(cause, LauncherError):
        raise cause from None
    if "unexpected pos" in str(cause) or "file write failed" in str(cause):  # torch.save, on a short write
        return "No space left on device, or a limit on the size of files"
    return getattr(cause, "strerror", None) or str(cause)
