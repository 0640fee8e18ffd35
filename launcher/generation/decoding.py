"""A batch of sequences that grow a token at a time, and that may join and leave between the steps.

On a GPU the step has static shapes, is replayed from a CUDA graph, and runs several times before the host
reads the tokens. On a CPU it computes only the rows and columns that are in use.
"""

import logging
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from launcher.generation.drawing import Draw
from launcher.generation.kv_cache import DecodeLayout, PrefillLayout, Store
from launcher.generation.predictor import Predictor

log = logging.getLogger(__name__)

# From logits, keys and the numbers of the draws, to tokens, log-probabilities and entropies.
DrawFunction = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_STEPS_AT_ONCE = 16  # on a GPU. A finished sequence wastes half as many on average
_FIRST_CAPACITY = 64  # tokens of a row, which then doubles
_PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}  # in one pass


@dataclass(eq=False)
class Row:
    """A sequence in a batch. The prompt's last token is the first of its own."""

    prompt: tuple[int, ...]  # without its last token
    own: list[int]
    key: int  # of its random numbers
    drawn: int = 0  # how many tokens it has drawn
    lane: int = 0  # slot × lanes + lane


class Batch:
    def __init__(self, predictor: Predictor, draw: DrawFunction, rows: int, slots: int, lanes: int) -> None:
        """Make room for `rows` sequences, of at most `slots` prompts with `lanes` sequences each."""
        self.predictor, self.draw, self.size, self.lanes = predictor, draw, rows, lanes
        self.rows: list[Row] = []
        self.prompts, self.own = Store(slots), Store(rows)
        self.slots: list[tuple[int, ...] | None] = [None] * slots  # the prompt in each
        self.unfilled: list[int] = []  # the slots whose prompts are still to be computed

        spec, device = predictor.spec, predictor.device
        self.is_cached = not spec.no_packing_reason
        self.steps_at_once = _STEPS_AT_ONCE if device.type == "cuda" and self.is_cached else 1
        self.is_static = self.steps_at_once > 1 and not (predictor.gathers or spec.scanning_layer)
        self.replay: Callable[[], None] | None = None
        # For each row: its last token, its position, its draw's number, and then what a step does not change.
        self.state = torch.zeros(7, rows, dtype=torch.int64, device=device)
        self.row_of_lane = torch.zeros(slots, lanes, dtype=torch.int64, device=device)
        self.drawn = torch.zeros(rows, 3, dtype=torch.float64, device=device)  # by the last step

    def add(self, row: Row) -> bool:
        """Add a sequence, unless there is no room for it. Return whether it was added."""
        if len(self.rows) == self.size:
            return False
        taken = {other.lane for other in self.rows}
        holding = [slot for slot, prompt in enumerate(self.slots) if prompt == row.prompt]
        lanes = (slot * self.lanes + lane for slot, lane in product(holding, range(self.lanes)))
        free = next((lane for lane in lanes if lane not in taken), None)
        if free is None:
            unused = set(range(len(self.slots))) - {lane // self.lanes for lane in taken}
            if not unused:
                return False
            slot = min(unused)
            self.slots[slot], free = row.prompt, slot * self.lanes
            self.unfilled.append(slot)
        row.lane = free
        self.rows.append(row)
        return True

    def remove(self, leaving: Collection[Row]) -> None:
        """Remove sequences, and move the last ones into their rows."""
        count = len(self.rows) - len(leaving)
        holes = [index for index, row in enumerate(self.rows[:count]) if row in leaving]
        moved = [index for index, row in enumerate(self.rows) if index >= count and row not in leaving]
        if holes:
            sources, targets = torch.tensor([moved, holes], device=self.predictor.device)
            self.own.move(sources, targets, max(len(self.rows[index].own) for index in moved))
        for hole, index in zip(holes, moved, strict=True):
            self.rows[hole] = self.rows[index]
        del self.rows[count:]

    @torch.no_grad()
    def run(self, steps: int) -> list[list[list[float]]]:
        """Draw `steps` more tokens in each row. Return each one's id, log-probability and entropy, by row."""
        self._upload()
        if self.is_cached:
            self._reserve(steps)
            self._prefill()
        results = self.drawn.new_empty(steps, self.size, 3)
        for step in range(steps):
            self.predictor.run(self.replay or partial(self._step_or_capture, step))
            results[step].copy_(self.drawn)
        drawn = results.cpu().transpose(0, 1)[: len(self.rows)].tolist()
        for row, tokens in zip(self.rows, drawn, strict=True):
            row.own += [int(token) for token, *_ in tokens]
            row.drawn += steps
        return drawn

    def _upload(self) -> None:
        """Tell the device of the rows. One that is not in use stays at position 0."""
        state: list[tuple[int, ...]] = [
            (
                row.own[-1],
                len(row.prompt) + len(row.own) - 1,
                row.drawn,
                1,
                row.key,
                len(row.prompt),
                row.lane,
            )
            for row in self.rows
        ]
        state += [(0,) * len(self.state)] * (self.size - len(state))
        row_of_lane = [0] * self.row_of_lane.numel()
        for index, row in enumerate(self.rows):
            row_of_lane[row.lane] = index
        self.state.copy_(torch.tensor(state).T)
        self.row_of_lane.copy_(torch.tensor(row_of_lane).view_as(self.row_of_lane))

    def _reserve(self, steps: int) -> None:
        needed = max(len(row.own) for row in self.rows) + steps - 1
        has_grown = self.own.reserve(max(_FIRST_CAPACITY, 1 << (needed - 1).bit_length()))
        longest = max(len(row.prompt) for row in self.rows)
        if self.prompts.reserve(longest + 16 - longest % 16) or has_grown:  # aligned for the matmuls
            self.replay = None

    def _prefill(self) -> None:
        """Compute the new prompts, packed into sequences of a bounded length."""
        device, tokens = self.predictor.device, list[tuple[int, int, int]]()
        while self.unfilled:
            slot = self.unfilled.pop()
            tokens += [(token, position, slot) for position, token in enumerate(self.slots[slot] or ())]
            if len(tokens) >= _PREFILL_TOKENS[device.type] or (tokens and not self.unfilled):
                table, tokens = torch.tensor(tokens).T.contiguous(), []
                inputs, positions, slots = table.to(device)
                layout = PrefillLayout(positions[None], table[1:2] == 0, prompts=self.prompts, slots=slots)
                self.predictor.run(partial(self.predictor, inputs[None], layout, lambda output: None))

    def _step_or_capture(self, steps_done: int) -> None:
        """Take a step. If its shapes are static, also capture the steps to come."""
        if not self.is_static:
            self._step(steps_done)
        elif _waits_for_device(self._step):  # as experts do where torch has no grouped kernel
            self.is_static = False
            _say_once("The sampler uses no CUDA graph, since this model's forward pass waits for the GPU.")
        else:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a checkpoint may be under way
                self._step()
            self.replay = graph.replay

    def _step(self, steps_done: int = 0) -> None:
        """Draw one token in each row. `steps_done` counts those that the host has not read yet."""
        rows = self.size if self.is_static else len(self.rows)
        tokens, positions, numbers, is_used, keys, lengths, lanes = self.state[:, :rows]
        if self.is_cached:
            layout = self._layout(positions, lengths, lanes, steps_done)
            logits = self.predictor(
                tokens[:, None], layout, lambda output: self.predictor.logits(output[:, 0])
            )
        else:
            logits = self.predictor.last_logits([[*row.prompt, *row.own] for row in self.rows])
        drawn = self.draw(logits, keys, numbers)
        self.drawn[:rows].copy_(torch.stack([values.double() for values in drawn], dim=1))
        tokens.copy_(drawn[0])
        positions += is_used
        numbers += 1

    def _layout(self, positions: Tensor, lengths: Tensor, lanes: Tensor, steps_done: int) -> DecodeLayout:
        slots, prompt_width, own_width = len(self.slots), self.prompts.capacity, self.own.capacity
        if not self.is_static:
            slots = max(row.lane for row in self.rows) // self.lanes + 1
            prompt_width = max(1, *(len(row.prompt) for row in self.rows))
            own_width = max(len(row.own) for row in self.rows) + steps_done
        return DecodeLayout(
            positions[:, None],
            torch.ones(len(positions), 1, dtype=torch.bool),
            prompts=self.prompts,
            own=self.own,
            prompt_width=prompt_width,
            own_width=own_width,
            prompt_lengths=lengths,
            lane_of_row=lanes,
            row_of_lane=self.row_of_lane[:slots],
        )


def cache_bytes_per_token(predictor: Predictor) -> int:
    """Return the memory that a token takes in the model's cache, by decoding one."""
    batch = Batch(predictor, Draw(1, 0, 0, 1), rows=1, slots=1, lanes=1)
    batch.is_static = False
    batch.add(Row((), [0], key=0))
    batch.run(1)
    return batch.own.bytes_per_token()


@cache
def _say_once(message: str) -> None:
    log.info("%s", message)


def _waits_for_device(work: Callable[[], None]) -> bool:
    """Do the work, and return True if the host waited for the GPU in it, which a CUDA graph cannot hold."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("synchronizing CUDA operation" in str(warning.message) for warning in caught or ())
