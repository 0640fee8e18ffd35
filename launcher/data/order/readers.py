"""The ranks that read a stream together: who reads a lane, and how its blocks reach the others."""

import pickle
from dataclasses import dataclass
from typing import Any, Protocol


class Link(Protocol):
    """Carries bytes between two ranks."""

    def send(self, content: bytes, rank: int) -> None: ...

    def receive(self, rank: int) -> bytes: ...


@dataclass(frozen=True)
class ReaderGroup:
    """A binary tree, so that in any world a rank has three peers at most, and gets a window once."""

    rank: int = 0
    size: int = 1
    per_node: int = 1
    link: Link | None = None  # needed by more ranks than one

    def lanes(self, count: int, one_a_node: bool) -> list[int]:
        """This rank's. Where ranks outnumber the lanes, the readers are spread over the nodes."""
        stride = self.per_node if one_a_node else 1
        readers = -(-self.size // stride)
        stride *= max(readers // count, 1)
        return [lane for lane in range(count) if lane % readers * stride == self.rank]

    def merge(self, mine: dict[int, Any]) -> dict[int, Any]:
        """The union of all ranks' dictionaries. Collective."""
        if self.link is None:
            return mine
        parent = (self.rank - 1) // 2
        children = range(2 * self.rank + 1, min(2 * self.rank + 3, self.size))
        for child in children:
            mine = mine | pickle.loads(self.link.receive(child))
        content = pickle.dumps(mine)
        if self.rank:
            self.link.send(content, parent)
            content = self.link.receive(parent)
        for child in children:
            self.link.send(content, child)
        return pickle.loads(content)


class GroupLink:
    """Over a gloo group that one thread alone uses."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, content: bytes, rank: int) -> None:
        import torch.distributed as dist

        dist.send_object_list([content], rank, self._group)

    def receive(self, rank: int) -> bytes:
        import torch.distributed as dist

        box: list[Any] = [None]
        dist.recv_object_list(box, rank, self._group)
        return box[0]
