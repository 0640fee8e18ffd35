"""What to change when no layout fits, or none without offload."""

from dataclasses import replace

from launcher.common.errors import UsageError
from launcher.config.mesh import DIMENSIONS
from launcher.planner.search import Candidate, Planner

_FSDP = ("fsdp.reshard_after_forward", "fsdp.accumulate")
_CHECKPOINTING = ("checkpointing.mode",)
_OFFLOAD = ("offload.parameters", "offload.activations")

# In the order of the time that they usually cost. None of them alters what is trained.
_CHANGES = (
    ("train.micro_batch",),
    _CHECKPOINTING,
    _FSDP,
    ("recompute.mode",),
    tuple(f"mesh.{name}" for name in (*DIMENSIONS, "ep")),
    _OFFLOAD,
)


def cheapest_change(planner: Planner, world: int) -> tuple[list[str], Candidate] | None:
    """Return the overrides with which the run would fit the same devices, and the layout that they allow."""
    keys: set[str] = set()
    changes = [change for change in _CHANGES if _is_fixed(planner, change)]
    for change in changes:
        keys.update(change)
        if entry := _best_with(planner, world, keys):
            break
    else:
        return None
    for cheaper in reversed(changes[: changes.index(change)]):  # which may no longer be needed
        if without := _best_with(planner, world, keys.difference(cheaper)):
            keys, entry = keys.difference(cheaper), without
    return _differences(planner, entry, keys), entry


def quicker_than_offload(planner: Planner, best: Candidate) -> tuple[list[str], Candidate] | None:
    """Return a change of a fixed key that beats `best`, if the search had to add offload to make that fit."""
    if best.setting.config.offload == planner.config.offload:
        return None
    as_asked, world = (
        planner.with_config(planner.config, {*planner.stated, *_OFFLOAD}),
        best.setting.shape.size,
    )
    if as_asked.best(world, 1):
        return None
    change = cheapest_change(as_asked, world)
    return change if change and planner.cost(change[1]) < planner.cost(best) else None


def _is_fixed(planner: Planner, keys: tuple[str, ...]) -> bool:
    if keys == _CHECKPOINTING:  # the search never varies it
        return planner.config.checkpointing.mode == "async"
    return any(key in planner.stated for key in keys)


def _best_with(planner: Planner, world: int, keys: set[str]) -> Candidate | None:
    """Return the best layout that fits when these keys may change."""
    config = planner.config
    if keys.issuperset(_FSDP):
        config = replace(config, fsdp=replace(config.fsdp, reshard_after_forward=True, accumulate="sharded"))
    if keys.issuperset(_CHECKPOINTING):
        config = replace(config, checkpointing=replace(config.checkpointing, mode="sync"))
    relaxed = planner.with_config(config, set(planner.stated) - keys.difference(_FSDP))
    try:
        return next(iter(relaxed.best(world, 1)), None)
    except UsageError:  # the trainer refuses these settings together
        return None


def _differences(planner: Planner, entry: Candidate, keys: set[str]) -> list[str]:
    """Return overrides for those of `keys` in which the entry differs from what the user asked for."""
    setting, asked = entry.setting, planner.config
    config, lines = setting.config, []
    if "train.micro_batch" in keys and config.train.micro_batch != asked.train.micro_batch:
        lines.append(f"train.micro_batch={config.train.micro_batch}")
    if keys.issuperset(_FSDP) and config.fsdp != asked.fsdp:
        lines += setting.fsdp_overrides()
    if "recompute.mode" in keys and config.recompute != asked.recompute:
        lines.append(f"recompute.mode={config.recompute.mode}")
    for name, degree in vars(setting.shape).items():
        if (
            f"mesh.{name}" in keys
            and f"mesh.{name}" in planner.stated
            and degree != getattr(asked.mesh, name)
        ):
            lines.append(f"mesh.{name}={degree}")
    for name, value in vars(config.offload).items():
        if f"offload.{name}" in keys and value != getattr(asked.offload, name):
            lines.append(f"offload.{name}={str(value).lower()}")
    if config.checkpointing != asked.checkpointing:
        lines.append("checkpointing.mode=sync")
    return lines
