"""The copy of the state in host memory, from which an asynchronous save writes while training goes on."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from launcher.checkpoint.tensors import Tree, flatten, map_tensors
from launcher.common import compat
from launcher.parallel.mesh import local
from launcher.parallel.offload import pinned_like


class Staging:
    """Keeps its buffers from one save to the next, since pinning memory is slow."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}  # of this rank's shards, by their keys in a checkpoint

    def copy(self, live: Tree) -> Tree:
        """Return a copy of `live` on the host. The copy that was returned before is overwritten."""
        sources = flatten(live)
        shards = {key: local(source) for key, source in sources.items()}
        self._allocate(shards)
        for key, shard in shards.items():
            self.buffers[key].copy_(shard, non_blocking=True)
        if any(shard.is_cuda for shard in shards.values()):
            torch.cuda.synchronize()
        buffers = {id(source): self.buffers[key] for key, source in sources.items()}

        def staged(source: Tensor) -> Tensor:
            buffer = buffers[id(source)]
            return compat.with_local(source, buffer) if isinstance(source, DTensor) else buffer

        return map_tensors(staged, live)

    def _allocate(self, shards: dict[str, Tensor]) -> None:
        """Make the missing buffers. A user's optimizer or model may add a tensor, or change one's shape."""
        self.buffers = {
            key: buffer
            for key, buffer in self.buffers.items()
            if key in shards and (buffer.shape, buffer.dtype) == (shards[key].shape, shards[key].dtype)
        }
        missing = {key: shard for key, shard in shards.items() if key not in self.buffers}
        on_gpu = {key: shard for key, shard in missing.items() if shard.is_cuda}
        self.buffers.update(zip(on_gpu, pinned_like(list(on_gpu.values())), strict=True))
        for key in missing.keys() - on_gpu.keys():  # pinning speeds up only a copy from a GPU
            self.buffers[key] = torch.empty_like(missing[key], pin_memory=False)
