"""Running a model for inference, in one process or with its weights sharded over many."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.weights import load_parameters
from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.common.progress import tick
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config, FsdpConfig, PrecisionConfig, RecomputeConfig
from launcher.generation.kv_cache import CachedLayout, KvCache
from launcher.kernels.attention.tiled import soft_cap
from launcher.modeling.spec import ModelSpec, allocate
from launcher.parallel import fsdp
from launcher.parallel.context import Layout
from launcher.parallel.device import choose_device
from launcher.parallel.mesh import Mesh
from launcher.parallel.parallelize import parallelize
from launcher.parallel.plan import find
from launcher.parallel.world import World

T = TypeVar("T")
R = TypeVar("R")
Pair = tuple[list[int], list[int]]  # a context, and the tokens that go on from it

_LOGITS_AT_ONCE = 256  # tokens
_SECONDS_BETWEEN_LINES = 60


class Predictor(nn.Module):
    """Computes logits for this rank's own sequences. A pass gathers weights, and so is collective."""

    def __init__(
        self, spec: ModelSpec, context: int, device: torch.device, world: World | None = None
    ) -> None:
        super().__init__()
        self.spec, self.network, self.context, self.device = spec, spec.network, context, device
        self.world = world
        self.before_pass: Callable[[], None] = lambda: None  # every rank calls it at the same point

    def map(
        self, work: Callable[[list[T]], list[R]], items: Sequence[T], batch: int, key: Callable[[T], int]
    ) -> list[R]:
        """Apply `work` to batches of the items, and return every item's result on every rank. Collective.

        Items with a similar `key` share a batch, and the batches are shared out among the ranks.
        """
        order = sorted(range(len(items)), key=lambda index: -key(items[index]))
        rank, ranks = (self.world.rank, self.world.size) if self.world else (0, 1)
        results: dict[int, R] = {}
        firsts = range(rank * batch, len(order), ranks * batch)
        for first in _with_progress(firsts, is_quiet=rank > 0 or len(firsts) < 2):
            indices = order[first : first + batch]
            results.update(zip(indices, work([items[index] for index in indices]), strict=True))
        if self.world:
            while self.world.all_reduce_max(0):  # another rank still needs this one's share of the weights
                self._run(*self._padded([[0]]), lambda output: output)
            results = {
                index: result
                for part in self.world.all_gather_object(results)
                for index, result in part.items()
            }
        return [results[index] for index in range(len(items))]

    def first_logits(self, rows: list[list[int]], cache: KvCache) -> Tensor:
        """Return the logits of the token after each sequence, and fill the empty `cache`."""
        inputs, padded = self._padded(rows)
        layout = CachedLayout(padded.positions, padded.starts, cache=cache, length=inputs.shape[1])
        ends = [len(row) - 1 for row in rows]
        return self._pass(inputs, layout, lambda output: self._logits(output[list(range(len(rows))), ends]))

    def later_logits(self, rows: list[list[int]], cache: KvCache) -> Tensor:
        """Return the logits of the token after each sequence. `cache` holds all but its last token."""
        inputs = torch.tensor([row[-1:] for row in rows], device=self.device)
        positions = torch.tensor([[len(row) - 1] for row in rows])
        length = max(map(len, rows))
        layout = CachedLayout(positions.to(self.device), positions == 0, cache=cache, length=length)
        return self._pass(inputs, layout, lambda output: self._logits(output[:, 0]))

    def likelihoods(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Return the log-probability of each continuation, and whether it is the greedy one."""
        # Answers of one token to one question share a row.
        inputs = [tuple((context + rest)[:-1][-self.context :]) for context, rest in pairs]
        rows = {row: index for index, row in enumerate(dict.fromkeys(inputs))}

        def read(output: Tensor) -> list[tuple[float, bool]]:
            return [
                self._likelihood(output[rows[row], len(row) - len(rest) : len(row)], rest)
                for row, (_, rest) in zip(inputs, pairs, strict=True)
            ]

        return self._pass(*self._padded(list(map(list, rows))), read)

    def forward(self, inputs: Tensor, layout: Layout, read: Callable[[Tensor], R]) -> R:
        """Return `read` of the network's output. It runs in here, where FSDP has gathered the head."""
        return read(self.spec.forward(self.network, inputs, layout))

    def _pass(self, inputs: Tensor, layout: Layout, read: Callable[[Tensor], R]) -> R:
        if self.world:
            self.world.all_reduce_max(1)  # tells the ranks that are done, in `map`
        return self._run(inputs, layout, read)

    @torch.no_grad()
    def _run(self, inputs: Tensor, layout: Layout, read: Callable[[Tensor], R]) -> R:
        tick()
        self.before_pass()
        return self(inputs, layout, read)

    def _padded(self, rows: list[list[int]]) -> tuple[Tensor, Layout]:
        """Return the sequences as one tensor, padded on the right, where no causal model looks."""
        inputs = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)
        return inputs, Layout.whole(torch.arange(inputs.shape[1], device=self.device).repeat(len(rows), 1))

    def _logits(self, output: Tensor) -> Tensor:
        if (head := find(self.network, self.spec.plan.head)) is not None:
            output = head(output)
        return soft_cap(output.float() * self.spec.logit_scale, self.spec.logit_softcap)

    def _likelihood(self, output: Tensor, tokens: list[int]) -> tuple[float, bool]:
        total, is_greedy = 0.0, True
        for start in range(0, len(tokens), _LOGITS_AT_ONCE):
            part = slice(start, start + _LOGITS_AT_ONCE)
            logits, labels = self._logits(output[part]), torch.tensor(tokens[part], device=self.device)
            total += float(logits.log_softmax(1).gather(1, labels[:, None]).sum(dtype=torch.float64))
            is_greedy &= torch.equal(logits.argmax(1), labels)
        return total, is_greedy


def _with_progress(batches: range, is_quiet: bool) -> Iterator[int]:
    """Yield the batches, with a progress bar on a terminal and an occasional line in a log."""
    if is_quiet or sys.stderr.isatty():
        yield from tqdm(batches, unit="batch", leave=False, disable=is_quiet)
        return
    said = time.monotonic()
    for done, batch in enumerate(batches, 1):
        yield batch
        if time.monotonic() - said >= _SECONDS_BETWEEN_LINES:
            say(f"Answered {done:,} of {len(batches):,} batches.")
            said = time.monotonic()


def load_predictor(
    spec: ModelSpec, checkpoint: Checkpoint | None, config: Config, context: int, world: World | None
) -> Predictor:
    """Load a model in fp32, from the checkpoint or else from the spec. Collective over `world`."""
    device = world.device if world else choose_device(config.run.device)
    predictor, mesh, state_device = Predictor(spec, context, device, world), None, device
    size = sum(parameter.numel() for parameter in spec.network.parameters())
    if world and (world.size > 1 or config.offload.parameters):
        mesh = Mesh(MeshShape(shard=world.size), world)
        for_inference = replace(
            config,
            fsdp=FsdpConfig(),
            precision=PrecisionConfig(param_dtype="fp32"),
            recompute=RecomputeConfig(),
        )
        parallelize(spec.network, spec.plan, for_inference, mesh, root=predictor)
        if config.offload.parameters:
            state_device = torch.device("cpu")
    elif 4 * size > (memory := fsdp.own_memory(device, per_node=1)):
        raise UsageError(
            f"The model takes {4 * size / 2**30:.0f} GiB, and one device has {memory / 2**30:.0f}; spread it "
            "with run.nproc=N, or keep it on the host with offload=cpu."
        )
    allocate(spec.network, state_device)
    load_parameters(dict(spec.network.named_parameters()), spec, checkpoint, mesh=mesh)
    for module in spec.network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return predictor.eval()
