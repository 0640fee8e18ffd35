"""Tensors to and from DCP files, reading nothing that could run code."""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from launcher.checkpoint.wrapped import reading_wrapped_weights
from launcher.errors import RunError, UsageError
from launcher.parallel.mesh import plain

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


class Reader(dcp.FileSystemReader):
    """DCP's own reader gives `.metadata` to unrestricted pickle. It reads tensors with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                self.metadata: Metadata = _MetadataUnpickler(file).load()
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
        try:
            with warnings.catch_warnings(), reading_wrapped_weights():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(flat, storage_reader=self, no_dist=True)
        except CheckpointException as error:  # which is no Exception
            raise RunError(f"{self.folder} cannot be loaded: {_first_cause(error)}") from error


def write(tree: Tree, folder: Path, group: dist.ProcessGroup) -> None:
    """Write and sync. Collective: if one rank fails, all raise OSError."""
    # Copying ahead would open a CUDA stream, and what is saved from a thread is on the host already.
    writer = dcp.FileSystemWriter(folder, sync_files=True, per_thread_copy_ahead=0)
    try:
        dcp.save(tree, storage_writer=writer, process_group=group)
    except CheckpointException as error:
        raise OSError(_first_cause(error)) from error


def flatten(tree: Tree, prefix: str = "") -> dict[str, Tensor]:
    """Under the keys that DCP gives them."""
    flat: dict[str, Tensor] = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    return {key: map_tensors(function, v) if isinstance(v, dict) else function(v) for key, v in tree.items()}


def _first_cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    if "unexpected pos" in str(cause) or "file write failed" in str(cause):  # torch.save, on a short write
        return "No space left on device, or a limit on the size of files"
    return getattr(cause, "strerror", None) or str(cause)
