"""Noticing that a node has gone silent. A cut cable closes no connection, so nothing else would."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch.distributed as dist

from launcher.messages import say
from launcher.parallel.rendezvous import some

SILENCE = 40.0  # seconds after which a node counts as missing
_BEATS = 20  # in that time


class Heartbeat:
    """One process of each node counts up in the store, and watches the counts of the other nodes."""

    def __init__(self, store: dist.Store, nodes: Sequence[str], own: str, *, speaks: bool = True) -> None:
        """With `speaks`, it prints who is missing. It never ends the job, since the node may come back."""
        self._store = store.clone()  # type: ignore[attr-defined]
        self._nodes, self._own = nodes, own
        self._heard = dict.fromkeys(nodes, time.monotonic())
        self._done = threading.Event()
        # Two threads, since a request to the store may never return.
        targets = [self._beat, self._announce] if speaks else [self._beat]
        self._threads = [threading.Thread(target=target, name="heartbeat", daemon=True) for target in targets]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(1)

    def missing(self) -> str | None:
        """Return a sentence that names the nodes which have been silent for too long, if there are any."""
        silent = [node for node, heard in self._heard.items() if time.monotonic() - heard > SILENCE]
        if self._own in silent:
            return f"This is {self._own}, which has been cut off from {self._nodes[0]} for {SILENCE:g} s."
        if silent:
            return f"Nothing has been heard for {SILENCE:g} s from {some(silent)}: frozen, dead or cut off."
        return None

    def _beat(self) -> None:
        keys = [f"heartbeat/{node}" for node in self._nodes]
        counts: dict[str, bytes] = {}
        with suppress(RuntimeError):  # the store is gone, which shows as silence
            for key in keys:
                self._store.add(key, 0)
            while not self._done.wait(SILENCE / _BEATS):
                self._store.add(f"heartbeat/{self._own}", 1)
                for node, count in zip(self._nodes, self._store.multi_get(keys), strict=True):
                    if counts.get(node) != count:
                        counts[node], self._heard[node] = count, time.monotonic()

    def _announce(self) -> None:
        seen = said = None
        while not self._done.wait(SILENCE / _BEATS):
            # Twice in a row, since a process that was suspended has heard nothing either.
            before, seen = seen, self.missing()
            if seen == before != said:
                said = seen
                say(
                    f"{seen} The job ends if that lasts for run.timeout."
                    if seen
                    else "All nodes answer again."
                )
