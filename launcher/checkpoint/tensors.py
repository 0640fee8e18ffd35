"""Writing and reading tensors in DCP's format, on a disk or in an object store.

Reading never runs code from a checkpoint. DCP's own fsspec classes are not used: they stream one upload per
rank, which cannot be retried, and they read in tiny requests.
"""

import io
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future
from torch.serialization import safe_globals

from launcher.checkpoint import manifest
from launcher.common import progress
from launcher.common.errors import LauncherError, RunError, UsageError
from launcher.config import parse
from launcher.parallel.mesh import plain
from launcher.storage.files import NFS_PATIENCE, Location, unseen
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
FILE_BYTES = 2**27  # held in memory for one request; a larger shard goes alone


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # its module differs between Pythons
            return PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class _RegionPlanner(dcp.DefaultLoadPlanner):
    """A DCP planner that loads one region of a stored tensor into `part`."""

    def __init__(self, items: list[dcp.ReadItem], part: Tensor) -> None:
        super().__init__()
        self.items, self.part = items, part

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self.items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.part


class Reader(dcp.FileSystemReader):
    """Reads a checkpoint's tensors safely.

    DCP's own reader would unpickle `.metadata` without restriction.
    """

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
        for name, start, end, items in _ranges(plan.items, self.storage_data):
            self.fs = _Downloads(self.folder, name, start, end)
            super().read_data(replace(plan, items=items), planner).wait()
        return super().read_data(replace(plan, items=[]), planner)

    def load(self, tree: Tree) -> None:
        """Fill this rank's shard of each tensor, with no communication between ranks."""
        flat = {key: plain(tensor) for key, tensor in flatten(tree).items()}
        for key, tensor in flat.items():  # DCP would convert another dtype without a word
            stored = self.tensors.get(key)
            if stored is None or (stored.size, stored.properties.dtype) != (tensor.shape, tensor.dtype):
                has = f"has {tuple(stored.size)} in {stored.properties.dtype}" if stored else "lacks it"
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
            with warnings.catch_warnings(), safe_globals(_TORCHAO_CLASSES), progress.working():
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


def write(tree: Tree, folder: Location, group: dist.ProcessGroup) -> manifest.Entries:
    """Write and sync the tensors, and return the manifest entries of any files that this rank uploaded.

    Collective: if one rank fails, all raise.
    """
    writer = _Uploader(folder) if isinstance(folder, RemotePath) else _DiskWriter(folder)
    try:
        with progress.working():
            dcp.save(tree, storage_writer=writer, process_group=group)
    except CheckpointException as error:
        raise OSError(_first_cause(error)) from error
    return writer.uploaded


def flatten(tree: Tree) -> dict[str, Tensor]:
    """Return the tree's tensors under the dotted keys that DCP gives them."""
    return {key: value for key, value in parse.flatten(tree).items() if isinstance(value, Tensor)}


def _first_cause(error: CheckpointException) -> str:
    """Describe the first failure in a DCP error. If that is a LauncherError, raise it instead."""
    cause, _ = next(iter(error.failures.values()))
    if isinstance(cause, LauncherError):
        raise cause from None
    if "unexpected pos" in str(cause) or "file write failed" in str(cause):  # torch.save, on a short write
        return "No space left on device, or a limit on the size of files"
    return getattr(cause, "strerror", None) or str(cause)


class _DiskWriter(dcp.FileSystemWriter):
    def __init__(self, folder: Path, *, sync_files: bool = True) -> None:
        # Copying ahead would open a CUDA stream, and what is saved from a thread is on the host already.
        super().__init__(folder, sync_files=sync_files, per_thread_copy_ahead=0)
        self.fs = _SharedDisk()
        self.uploaded: manifest.Entries = {}

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(save_id=self.save_id)  # without the path, which may have come from the environment


class _SharedDisk(FileSystem):
    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Make the folder and wait to see it. NFS can say that it exists, and then that it does not."""
        for folder in (Path(path).parent, Path(path)):
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
            unseen(folder.parent, [folder.name], NFS_PATIENCE)


class _Uploader(_DiskWriter):
    """Uploads this rank's shards to an object store, in files that are checksummed on their way out."""

    def __init__(self, folder: RemotePath) -> None:
        super().__init__(Path(), sync_files=False)
        self.fs = _Uploads(folder, self.uploaded)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        files: list[list[dcp.WriteItem]] = [[]]
        size = 0
        for item in plan.items:
            assert item.tensor_data
            added = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
            if files[-1] and size + added > FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(item)
            size += added
        results = []
        for number, items in enumerate(files):
            naming = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            results += super().write_data(replace(plan, items=items, storage_data=naming), planner).wait()
        done: Future[list[Any]] = Future()
        done.set_result(results)
        return done


class _Buffer(io.BytesIO):
    def close(self) -> None:
        """Stay open, since DCP closes the stream before it is uploaded."""


class _Uploads(FileSystem):
    """A DCP file system that uploads each file in one request.

    `.metadata` gets its final name at once, since only the manifest publishes a checkpoint.
    """

    def __init__(self, folder: RemotePath, uploaded: manifest.Entries) -> None:
        self.folder, self.uploaded = folder, uploaded

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        buffer, name = _Buffer(), Path(path).name.removesuffix(".tmp")
        yield buffer
        content = buffer.getvalue()
        (self.folder / name).write_bytes(content)
        self.uploaded[name] = manifest.entry([content])

    def mkdir(self, path: object) -> None:
        self.folder.mkdir()

    def exists(self, path: object) -> bool:
        return False

    def rename(self, path: object, new_path: object) -> None:
        pass


class _Downloads(FileSystem):
    """A DCP file system that serves one range of one file, fetched at once or kept from its verification."""

    def __init__(self, folder: RemotePath, name: str, start: int, end: int) -> None:
        if name in folder.downloaded:
            self.window = _Window(folder.downloaded[name], 0)
        else:
            self.window = _Window((folder / name).read_bytes(start, end), start)

    @contextmanager
    def create_stream(self, path: object, mode: str) -> Any:
        yield self.window


class _Window(io.BytesIO):
    """A part of a file, addressed by offsets in the whole file."""

    def __init__(self, content: bytes, start: int) -> None:
        super().__init__(content)
        self.start = start

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_SET:
            offset -= self.start
        return super().seek(offset, whence) + self.start

    def tell(self) -> int:
        return super().tell() + self.start


def _ranges(
    items: list[dcp.ReadItem], places: Mapping[Any, Any]
) -> Iterator[tuple[str, int, int, list[dcp.ReadItem]]]:
    """Group the items that lie side by side in a file. Yield each group's file, start, end and items."""

    def span(item: dcp.ReadItem) -> tuple[str, int, int]:
        place = places[item.storage_index]
        return place.relative_path, place.offset, place.offset + place.length

    run: list[dcp.ReadItem] = []
    name, start, end = "", 0, 0
    for item in sorted(items, key=span):
        file, first, last = span(item)
        if run and (file != name or first > end or last - start > FILE_BYTES):
            yield name, start, end, run
            run = []
        if not run:
            name, start = file, first
        run.append(item)
        end = last
    if run:
        yield name, start, end, run


class _Fp8Weight(Tensor):
    _tensor: Tensor  # the values, in fp32

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*(arg._tensor if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


class _Fp8Settings:
    """Stands in for torchao's matmul settings, which a run takes from its config instead."""

    def __new__(cls, *_: object) -> "_Fp8Settings":
        return super().__new__(cls)


# Older fp8 checkpoints hold weights inside torchao's tensor subclass. These stand in for the classes that
# such a file names, so that it opens with or without torchao.
_TORCHAO_CLASSES: list[Any] = [
    (_Fp8Weight, "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor"),
    (_Fp8Settings, "torchao.float8.float8_training_tensor.LinearMMConfig"),
    (_Fp8Settings, "torchao.float8.float8_training_tensor.ScaledMMConfig"),
]
