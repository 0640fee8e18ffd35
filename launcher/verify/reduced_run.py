"""The run that `verify` checks: the user's own, with a few steps, and fewer layers if it is too large."""

from dataclasses import replace

from torch import nn

from launcher.common.errors import UsageError
from launcher.config.commands import EvalConfig
from launcher.config.mesh import MeshShape
from launcher.config.schema import CheckpointingConfig, Config, LogConfig, LoggerConfig, ProfileConfig
from launcher.modeling.build import build_spec
from launcher.modeling.spec import ModelSpec
from launcher.parallel.plan import find

# The plain process has weights, gradients and two moments in fp32, and the mesh's record of two of those.
_BYTES_PER_PARAMETER = 24
_TIE_BREAKER = "launcher.verify.reward.tie_breaker"


def shortened(config: Config, directory: str) -> Config:
    """Return the config of a new run of `verify.steps` steps, which saves before the last one.

    It has no warm-up, which would leave its updates too small to see.
    """
    steps = config.verify.steps
    if set(config.train.skip_steps) >= set(range(1, steps + 1)):
        raise UsageError("train.skip_steps leaves no update to verify; raise verify.steps.")
    saving = CheckpointingConfig("sync" if config.checkpointing.mode == "sync" else "async")
    if config.objective.rewards:  # a step's snapshots are those of one update
        rewards = [*config.objective.rewards, _TIE_BREAKER]
        config = replace(config, objective=replace(config.objective, updates=1, rewards=rewards))
    if config.objective.samples_rollouts:
        config = replace(config, rollout=replace(config.rollout, keep=steps))
    return replace(
        config,
        resume="auto",
        run=replace(config.run, dir=directory, time_limit=None),
        train=replace(config.train, steps=steps, stop_at=None, epochs=None, tokens=None, new_phase=False),
        schedule=replace(config.schedule, name="constant", warmup=0, decay_steps=None),
        checkpointing=replace(saving, every=steps - 1, every_minutes=0),
        eval=EvalConfig(),
        log=LogConfig(every=1),
        logger=LoggerConfig(),
        profile=ProfileConfig(),
        callbacks=[],
    )


def layers_to_keep(spec: ModelSpec, config: Config, shape: MeshShape, memory: int) -> int:
    """Return `verify.layers`, or else as many layers as one process can hold in half of `memory`."""
    blocks = spec.plan.blocks_of(spec.network)
    if config.verify.layers:
        if not blocks:
            raise UsageError("verify.layers cuts a list of blocks, and this model has none; leave it out.")
        return min(config.verify.layers, len(blocks))
    size, keep = _size(spec.network), len(blocks)
    while size * _BYTES_PER_PARAMETER > memory / 2 and keep > max(2, config.mesh.stages(shape.pp)):
        keep -= 1
        size -= _size(blocks[keep])
    return keep


def build_reduced_spec(layers: int, config: Config, vocab_size: int) -> ModelSpec:
    """Build the model with only its first `layers` blocks, and with its dropout modules turned off."""
    spec = build_spec(config, vocab_size)
    container = find(spec.network, spec.plan.blocks)
    if container is not None:
        for name, _ in list(container.named_children())[layers:]:
            delattr(container, name)
    for module in spec.network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if spec.moe:
        kept = tuple(layer for layer in spec.moe.layers if find(spec.network, layer.experts))
        return replace(spec, moe=replace(spec.moe, layers=kept) if kept else None)
    return spec


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
