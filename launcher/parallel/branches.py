"""Models that branch on their data, so that ranks use different parameters or skip a block.

FSDP reduces whichever gradients a rank has, in one buffer, and gathers a unit when it is called. Left alone,
it would add one parameter's gradient to another's, or wait for a rank that never calls.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from launcher.common import compat
from launcher.common.errors import RankError
from launcher.parallel.mesh import Mesh
from launcher.parallel.world import World

_PATIENCE = 15  # seconds for the other ranks to take a new path too
_MODELS = count()


class UnusedParameters:
    """Makes a rank reduce zeros for a parameter that it did not use.

    A parameter that no rank used has no gradient, as in plain torch.
    """

    def __init__(self, world: World, roots: list[nn.Module], parameters: Mapping[str, nn.Parameter]) -> None:
        self.world, self.parameters, self.used = world, parameters, set[Any]()
        for root in roots:
            compat.reduce_unused_parameters(root, self.used.add)

    def watch(self, parameters: Iterable[nn.Parameter]) -> None:
        """Also track these parameters, which FSDP does not manage."""
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self.used.add)

    def drop_gradients(self, names: list[str]) -> None:
        """Remove the gradients of the named parameters that no rank used. Collective, on the host.

        Call it after a step's last backward pass. `names` may include those of other pipeline stages.
        """
        parameters = [self.parameters.get(name) for name in names]
        used = torch.tensor([parameter in self.used for parameter in parameters], dtype=torch.uint8)
        dist.all_reduce(used, dist.ReduceOp.MAX, self.world.host_group)
        for parameter, is_used in zip(parameters, used.tolist(), strict=True):
            if parameter is not None and not is_used:
                parameter.grad = None
        self.used.difference_update(parameters)

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Drop the unused gradients before an optimizer's step. It is a hook for a user's own loop."""
        own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if self.used and (names := [name for name, p in self.parameters.items() if p in own]):
            self.drop_gradients(names)


class CallOrder:
    """Checks that the ranks of a pipeline stage call the modules that communicate in the same order.

    A pass that repeats the last one costs nothing. A rank that leaves that path asks the others before each
    call. It asks through the store, since a collective could pair up with another one that they are waiting
    in.
    """

    def __init__(self, mesh: Mesh, modules: Mapping[nn.Module, str]) -> None:
        world, stage = mesh.world, mesh.pp.get_local_rank()
        self.world, self.ranks = world, world.size // mesh.shape.pp
        self.store = dist.PrefixStore(f"calls/{next(_MODELS)}/{stage}", world.store)
        self.agreed: dict[bool, list[str]] = {}  # of the last pass, with gradients and without
        self.calls: list[str] | None = None  # so far in this pass
        self.passes = 0
        for module, name in modules.items():
            module.register_forward_pre_hook(partial(self._before, name), prepend=True)
            module.register_forward_hook(partial(self._after, name), prepend=True)

    @contextmanager
    def checking(self) -> Iterator[None]:
        training = torch.is_grad_enabled()
        self.expected = self.agreed.get(training, [])
        self.calls = calls = list[str]()
        self.on_path, self.passes = True, self.passes + 1
        yield
        self._check_call("the end of the pass")
        self.agreed[training], self.calls = calls, None

    @torch.compiler.disable
    def _before(self, name: str, *_: Any) -> None:
        self._check_call(name)

    @torch.compiler.disable
    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in compat.tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self._check_call(f"the backward pass of {name}"))

    def _check_call(self, call: str) -> None:
        if self.calls is None:
            return
        place = len(self.calls)
        self.calls.append(call)
        self.on_path = self.on_path and self.expected[place : place + 1] == [call]
        if self.on_path:
            return
        key = f"{self.passes}/{place}"
        first = self.store.compare_set(key, "", call).decode()
        if first != call or self.store.add(f"{key}/ranks", 1) == self.ranks:
            self.store.compare_set(f"{key}/last", "", call)
        # In the first pass every rank asks, and one may be minutes late for compiling.
        patience = _PATIENCE if self.expected else self.world.patience
        try:
            self.store.wait([f"{key}/last"], timedelta(seconds=patience))
        except dist.DistStoreError:  # the others have kept to the old path
            raise self._mismatch(call, "".join(self.expected[place : place + 1])) from None
        if others := {first, self.store.get(f"{key}/last").decode()} - {call}:
            raise self._mismatch(call, min(others))

    def _mismatch(self, call: str, other: str) -> RankError:
        return RankError(
            f"Rank {self.world.rank} came to {call} where another came to {other}: the model skips a block, "
            "or drops its output, on some ranks only, and they must take part in its collectives together. "
            "Call every block and branch inside it, or set fsdp.wrap=root with mesh.cp=1 and mesh.tp=1."
        )
