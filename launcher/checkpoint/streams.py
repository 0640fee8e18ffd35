"""How DCP's bytes reach a disk or an object store, and come back from the store.

DCP's own fsspec classes stream one upload a rank, which cannot be tried again, and read in tiny requests.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.futures import Future

from launcher.checkpoint import manifest
from launcher.storage.files import NFS_PATIENCE, unseen
from launcher.storage.remote import RemotePath

FILE_BYTES = 2**27  # held in memory for one request; a larger shard goes alone


class DiskWriter(dcp.FileSystemWriter):
    def __init__(self, folder: Path, *, sync_files: bool = True) -> None:
        # Copying ahead would open a CUDA stream, and what is saved from a thread is on the host already.
        super().__init__(folder, sync_files=sync_files, per_thread_copy_ahead=0)
        self.fs = _SharedDisk()
        self.uploaded: manifest.Entries = {}

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(save_id=self.save_id)  # without the path, which may have come from the environment


class _SharedDisk(FileSystem):
    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Every rank makes the folder. NFS can tell one that it exists, and then that it does not."""
        for folder in (Path(path).parent, Path(path)):
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
            unseen(folder.parent, [folder.name], NFS_PATIENCE)


class Uploader(DiskWriter):
    """Each rank uploads its own shards, in files that are checksummed on their way out."""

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
        """DCP closes it before it is uploaded."""


class _Uploads(FileSystem):
    """The manifest is what publishes, so `.metadata` gets its name at once and is not renamed."""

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


class Downloads(FileSystem):
    """One range of one file, fetched in one request unless it was kept when it was verified."""

    def __init__(self, folder: RemotePath, name: str, start: int, end: int) -> None:
        if name in folder.downloaded:
            self.window = _Window(folder.downloaded[name], 0)
        else:
            self.window = _Window((folder / name).read_bytes(start, end), start)

    @contextmanager
    def create_stream(self, path: object, mode: str) -> Any:
        yield self.window


class _Window(io.BytesIO):
    """A part of a file, under the offsets of the whole."""

    def __init__(self, content: bytes, start: int) -> None:
        super().__init__(content)
        self.start = start

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == os.SEEK_SET:
            offset -= self.start
        return super().seek(offset, whence) + self.start

    def tell(self) -> int:
        return super().tell() + self.start


def ranges(
    items: list[dcp.ReadItem], places: Mapping[Any, Any]
) -> Iterator[tuple[str, int, int, list[dcp.ReadItem]]]:
    """The file, start and end of each run of items that lie side by side, and those items."""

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
