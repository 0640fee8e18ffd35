"""The failures of one rank that have a known cure, put into words."""

import re

import torch
import torch.distributed as dist

from launcher.config.schema import Config
from launcher.errors import RankError

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Connection was likely closed"
)


def explain(error: BaseException, config: Config, rank: int) -> RankError | None:
    """None for anything else, which deserves its traceback."""
    cause: BaseException | None = error
    while cause is not None:  # a pipeline stage wraps what its module raised
        ours = isinstance(cause, RuntimeError)
        if isinstance(cause, MemoryError | torch.OutOfMemoryError) or (
            ours and _NO_MEMORY.search(str(cause))
        ):
            return RankError(f"Rank {rank} ran out of memory. Try, in this order: {_savings(config)}.")
        if isinstance(cause, dist.DistNetworkError) or (ours and _PEER_GONE.search(str(cause))):
            return RankError(
                f"Rank {rank} lost its connection to another rank, which died or was cut off. "
                "Start the run again to resume it.",
                echo=True,
            )
        cause = cause.__cause__
    return None


def _savings(config: Config) -> str:
    """Cheapest first. All but the precision leave the result as it is."""
    untried = {
        "train.micro_batch=1": config.train.micro_batch != 1,
        "precision=bf16": config.precision.param_dtype == "fp32",
        "recompute=full": config.recompute.mode != "full",
        "fsdp.reshard_after_forward=true fsdp.accumulate=sharded": config.fsdp.accumulate != "sharded",
        "mesh=fsdp": config.mesh.replicate != 1,
        "mesh=fsdp_cp for long rows": config.mesh.cp == 1,
        "offload=all": not (config.offload.parameters and config.offload.activations),
        "more devices": True,
    }
    return ", ".join(key for key, helps in untried.items() if helps)
