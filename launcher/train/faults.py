"""Handling a rank's failure: explaining it, with a fix where one is known, and recording it."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import torch
import torch.distributed as dist

from launcher.common.errors import Crashed, LauncherError, RankError, RankLost, UsageError, is_shared
from launcher.common.redaction import redact
from launcher.config.schema import Config
from launcher.parallel.world import World
from launcher.storage.journal import add_last_words
from launcher.storage.results import record_failure
from launcher.storage.rundir import Result, RunDirectory
from launcher.tracking.console import LogFile

log = logging.getLogger(__name__)

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely closed"
)


class FailureRecorder:
    """Writes the error that ends its `with` block to train.log and result.json.

    Create it once the directory is locked.
    """

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        world: World,
        reached: Callable[[], Result],
        log_file: LogFile,
    ) -> None:
        """`reached` returns a failed result with the current step, loss and mesh."""
        self.config, self.directory, self.world, self.reached = config, directory, world, reached
        self.earlier, self.log_file = directory.read_result(), log_file
        self.has_begun = False  # until then, a refusal is of the command and no failure of the run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, UsageError) and not self.has_begun:
            return
        if isinstance(error, LauncherError):
            self._record(error)
        elif isinstance(error, Exception):
            known = explain(error, self.config, self.world.rank)
            self._record(known or Crashed.of(error, self.world.rank))
            if known:
                raise known from error

    def report_stall(self, cause: str) -> None:
        log.critical("%s", cause)
        self._record(RankError(cause), logged=self.world.is_main)

    def _record(self, error: LauncherError, *, logged: bool = False) -> None:
        if is_shared(error) and not self.world.is_main:
            return
        with suppress(LauncherError):  # a full disk must not hide the cause
            self.log_file.open()
        if not logged:
            add_last_words(self.directory.log_file, redact(f"{error}\n"), self.world.rank)
        record_failure(self.directory, error, self.earlier, self.reached())


def explain(error: BaseException | None, config: Config, rank: int) -> RankError | None:
    """Return an error that names the cause and a fix, or None if the cause is unknown."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _NO_MEMORY):
            return RankError(f"Rank {rank} ran out of memory. Try, in this order: {_savings(config)}.")
        if isinstance(error, dist.DistNetworkError) or _says(error, _PEER_GONE):
            return RankLost(
                f"Rank {rank} lost its connection to another rank, which died or was cut off. "
                "Start the run again to resume it."
            )
        error = error.__cause__  # a pipeline stage wraps what its module raised
    return None


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    """Return True for a RuntimeError whose text matches. The CPU allocator and gloo raise no other type."""
    return isinstance(error, RuntimeError) and pattern.search(str(error)) is not None


def _savings(config: Config) -> str:
    """Return the unused ways to save memory, cheapest first. Only the precision changes the result."""
    untried = {
        "train.micro_batch=1": config.train.micro_batch != 1,
        "precision=bf16": config.precision.param_dtype == "fp32",
        "recompute=full": config.recompute.mode != "full",
        "fsdp.reshard_after_forward=true fsdp.accumulate=sharded": config.fsdp.accumulate != "sharded",
        "mesh=fsdp": config.mesh.replicate != 1,
        "mesh=fsdp_cp for long sequences": config.mesh.cp == 1,
        "offload=all": not (config.offload.parameters and config.offload.activations),
        "more devices": True,
    }
    return ", ".join(key for key, helps in untried.items() if helps)
