"""Falling back to eager mode on every rank when Inductor fails on any of them.

A failure can be local to one rank, such as a full disk or a missing C compiler. Compiled and eager blocks
do not make the same collective calls, so ranks that communicate inside a block must switch at the same graph.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from launcher.errors import first_line
from launcher.parallel import compat
from launcher.parallel.mesh import Mesh

log = logging.getLogger(__name__)

# How long to wait for the other ranks to start on a graph. If a model branches on its data, they may never.
_GRACE = timedelta(seconds=15)
_MODELS = count()


class EagerFallback:
    """Compiles a model's blocks, and runs them eagerly after the first failure."""

    def __init__(self, mesh: Mesh, options: dict[str, Any] | None) -> None:
        self.world, self.inductor = mesh.world, compat.inductor_backend(options)
        self.blocks_communicate = mesh.shape.cp * mesh.shape.tp * mesh.shape.ep > 1
        self.stage_size = mesh.world.size // mesh.shape.pp
        self.store = dist.PrefixStore(f"graphs/{next(_MODELS)}/{mesh.pp.get_local_rank()}", mesh.world.store)
        self.graphs = count()
        self.failure: str | None = None
        self.all_ranks_know = False

    def compile(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(forward, backend=self._compile_graph, dynamic=False)
        return lambda *args, **kwargs: (forward if self.failure else compiled)(*args, **kwargs)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Surround a pass over a batch. At its end, every rank learns of any failure. Collective."""
        with compat.uncompiled_on_failure():  # for errors in tracing, which are the same on every rank
            yield
        if self.all_ranks_know:
            return
        self.failure = self.world.first(self.failure)
        if self.failure:
            self.all_ranks_know = True
            log.warning(
                "torch.compile failed on %s. The run continues uncompiled, which is slower and takes more "
                "memory. Set train.compile=true to see the whole error.",
                self.failure,
            )

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The backend for torch.compile. After a failure it returns the graph's own eager `forward`."""
        if self.failure:  # in an earlier graph of the block that is running
            return graph.forward
        with self._with_other_ranks():
            try:
                compiled = self.inductor(graph, inputs)
            except compat.compiler_control_flow():
                raise
            except Exception as error:
                self.failure = f"rank {self.world.rank} ({first_line(error)})"
        return graph.forward if self.failure else compiled

    @contextmanager
    def _with_other_ranks(self) -> Iterator[None]:
        """Wait until the ranks of this pipeline stage have compiled the same graph, and share any failure.

        This goes through the store, since a collective would hang if another rank did not need the graph.
        """
        if not self.blocks_communicate:
            yield
            return
        store = dist.PrefixStore(str(next(self.graphs)), self.store)
        self._arrive(store, "started")
        try:
            yield
        finally:
            if self.failure:
                store.compare_set("failure", "", self.failure)
            self._arrive(store, "finished")
        with suppress(dist.DistStoreError):
            store.wait(["all started"], _GRACE)
            store.wait(["all finished"], timedelta(seconds=self.world.patience))
        if store.check(["failure"]):
            self.failure = store.get("failure").decode()

    def _arrive(self, store: dist.Store, point: str) -> None:
        if store.add(point, 1) == self.stage_size:
            store.set(f"all {point}", "yes")
