"""Running a model for inference, in one process or with its weights sharded over many."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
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
from launcher.kernels.attention.tiled import soft_cap
from launcher.kernels.nf4 import BYTES_PER_VALUE
from launcher.modeling.quantized import hold_packed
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
    """Computes logits for this rank's own sequences. If a pass `gathers` weights, it is collective."""

    def __init__(
        self, spec: ModelSpec, context: int, device: torch.device, world: World | None = None
    ) -> None:
        super().__init__()
        self.spec, self.network, self.context, self.device = spec, spec.network, context, device
        self.world, self.gathers = world, False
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
            self.serve_other_ranks()
            results = {
                index: result
                for part in self.world.all_gather_object(results)
                for index, result in part.items()
            }
        return [results[index] for index in range(len(items))]

    def serve_other_ranks(self) -> None:
        """Run passes for as long as another rank needs this one's share of the weights. Collective."""
        while self.gathers and self.world and self.world.all_reduce_max(0):
            self._run(partial(self, *self._padded([[0]]), lambda output: None))

    def run(self, one_pass: Callable[[], R]) -> R:
        """Run a function that calls this module once."""
        if self.gathers and self.world:
            self.world.all_reduce_max(1)  # tells the ranks that are in `serve_other_ranks`
        return self._run(one_pass)

    def last_logits(self, rows: list[list[int]]) -> Tensor:
        """Return the logits of the token after each sequence, with no cache. It is one pass, for `run`."""
        ends = [len(row) - 1 for row in rows]
        return self(*self._padded(rows), lambda output: self.logits(output[list(range(len(rows))), ends]))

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

        return self.run(partial(self, *self._padded(list(map(list, rows))), read))

    def forward(self, inputs: Tensor, layout: Layout, read: Callable[[Tensor], R]) -> R:
        """Return `read` of the network's output. It runs in here, where FSDP has gathered the head."""
        return read(self.spec.forward(self.network, inputs, layout))

    def logits(self, output: Tensor) -> Tensor:
        """Return the logits for some of the network's output, in fp32. Call it from a `read` function."""
        if (head := find(self.network, self.spec.plan.head)) is not None:
            output = head(output)
        logits, scale = output.float(), self.spec.logit_scale
        return soft_cap(logits if scale == 1 else logits * scale, self.spec.logit_softcap)

    @torch.no_grad()
    def _run(self, one_pass: Callable[[], R]) -> R:
        tick()
        self.before_pass()
        return one_pass()

    def _padded(self, rows: list[list[int]]) -> tuple[Tensor, Layout]:
        """Return the sequences as one tensor, padded on the right, where no causal model looks."""
        inputs = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)
        return inputs, Layout.whole(torch.arange(inputs.shape[1], device=self.device).repeat(len(rows), 1))

    def _likelihood(self, output: Tensor, tokens: list[int]) -> tuple[float, bool]:
        total, is_greedy = 0.0, True
        for start in range(0, len(tokens), _LOGITS_AT_ONCE):
            part = slice(start, start + _LOGITS_AT_ONCE)
            logits, labels = self.logits(output[part]), torch.tensor(tokens[part], device=self.device)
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
    needed, memory = 4.0 * size, fsdp.own_memory(device, per_node=1)
    is_sharded = world is not None and (world.size > 1 or config.offload.parameters)
    if is_sharded or needed > memory / 2:  # otherwise dequantising once is faster than for each token
        hold_packed(spec.network, spec.quantized, torch.float32)
        needed -= (4 - BYTES_PER_VALUE) * spec.quantized_size()
    if world and is_sharded:
        mesh, predictor.gathers = Mesh(MeshShape(shard=world.size), world), True
        for_inference = replace(
            config,
            fsdp=FsdpConfig(),
            precision=PrecisionConfig(param_dtype="fp32"),
            recompute=RecomputeConfig(),
        )
        parallelize(spec.network, spec.plan, for_inference, mesh, root=predictor)
        if config.offload.parameters:
            state_device = torch.device("cpu")
    elif needed > memory:
        raise UsageError(
            f"The model takes {needed / 2**30:.0f} GiB, and one device has {memory / 2**30:.0f}; spread it "
            "with run.nproc=N, or keep it on the host with offload=cpu."
        )
    allocate(spec.network, state_device)
    load_parameters(dict(spec.network.named_parameters()), spec, checkpoint, mesh=mesh)
    for module in spec.network.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return predictor.eval()
