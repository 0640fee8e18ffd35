"""The host memory that one rank needs for its tensors."""

from dataclasses import dataclass

from launcher.parallel.device import pins_exact_sizes
from launcher.parallel.offload import MAX_WASTE
from launcher.planner.setting import Setting
from launcher.planner.shares import StageShare


@dataclass(frozen=True)
class HostMemory:
    """Bytes of the rank that needs the most."""

    offload: int
    checkpoint: int  # the copy of the state from which an asynchronous save writes

    @property
    def total(self) -> int:
        return self.offload + self.checkpoint


def host_memory(setting: Setting, share: StageShare, activations: float) -> HostMemory:
    """Return what a rank of this pipeline stage needs, if it offloads so many bytes of `activations`."""
    config, state = setting.config, setting.state_bytes(share)
    is_gpu = setting.traces.cluster.is_gpu
    offload = activations / (1 - MAX_WASTE)
    if setting.offloads_state:
        # FSDP pins each shard of a weight or a gradient on its own.
        rounding = 1 if pins_exact_sizes() else setting.shares.pinned_ratio(setting.shards * setting.shape.tp)
        offload += rounding * (state.weights + state.gradients) + state.reference + state.optimizer
    checkpoint = 0.0
    if config.checkpointing.mode == "async":
        checkpoint = state.weights - state.lora_base + state.reference + state.optimizer
        if is_gpu and not setting.offloads_state:  # only then is the copy pinned
            checkpoint /= 1 - MAX_WASTE
    return HostMemory(round(offload), round(checkpoint))
