"""The traits of each key: whether it may change on a resume, in a sweep or between nodes, or imports code."""

import re
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from launcher.config.commands import is_task_file
from launcher.config.rollout import BUILT_IN_REWARDS

# These may differ between a job's nodes: each concerns one node alone, or only rank 0 uses it.
_PER_NODE = (
    *("run.dir", "run.nproc", "run.device", "run.time_limit", "run.trust_code", "run.from_env"),
    *("data.cache_dir", "logger.", "vars", "plan.", "sweep."),
)
# Rank 0's run or checkpoint is the one that all read, and the data are compared once they are open.
_LOCATIONS = (
    "resume",
    "train.init_from",
    "teacher.path",
    "data.path",
    "data.eval_path",
    "data.mix",
    "data.eval_sets",
)


class Trait(Flag):
    NONE = 0  # may change on a resume, which prints the change
    FIXED = auto()  # a resume refuses a change
    WEIGHTS = auto()  # so does any other use of the stored weights
    QUIET = auto()  # a resume does not mention a change
    PER_LAUNCH = auto()  # a resume does not inherit it
    INCIDENTAL = auto()  # where or how a run is computed, not what: a sweep's job stays the same job
    CODE = auto()  # can import code, so a stored value needs the user's consent
    PER_RUN = auto()  # a new run from the stored weights does not inherit it
    PHASE = auto()  # of a fixed key: train.new_phase lets it change
    DERIVED = auto()  # if it is unset, the first launch fills it in, and later ones keep that value


_OF_ONE_LAUNCH = Trait.QUIET | Trait.PER_LAUNCH | Trait.INCIDENTAL

# The first match wins. The data are compared by their content instead, when the loader seeks: files may move.
_TRAITS = {
    "seed": Trait.FIXED,
    "resume": _OF_ONE_LAUNCH,
    "model.path": Trait.NONE,  # a checkpoint knows its source by what that holds
    "model.revision": Trait.NONE,
    **dict.fromkeys(("model.base", "model.skip_tensors"), Trait.DERIVED),
    "model.use_adapter": Trait.FIXED | Trait.WEIGHTS | Trait.DERIVED,
    **dict.fromkeys(("model.pins", "data.pins"), Trait.QUIET | Trait.INCIDENTAL),
    "model.target": Trait.CODE,
    "model.trust_remote_code": Trait.CODE,
    "model.init_std": Trait.NONE,
    "model.rope_*": Trait.FIXED | Trait.PHASE,
    **dict.fromkeys(("model.added_tokens", "model.untie_head"), Trait.FIXED | Trait.WEIGHTS | Trait.DERIVED),
    "model.*": Trait.FIXED | Trait.WEIGHTS,
    "lora.rank_is_default": _OF_ONE_LAUNCH,
    "lora.dropout": Trait.FIXED | Trait.DERIVED,
    **dict.fromkeys(
        ("lora.token_ids", "lora.save_base"), Trait.FIXED | Trait.WEIGHTS | Trait.DERIVED | Trait.PER_RUN
    ),
    "lora.*": Trait.FIXED | Trait.WEIGHTS,
    **dict.fromkeys(("train.seq_len", "train.global_batch", "train.batch_ramp"), Trait.FIXED | Trait.PHASE),
    "train.new_phase": _OF_ONE_LAUNCH,
    "train.stop_at": _OF_ONE_LAUNCH,
    "train.init_from": Trait.QUIET,
    "train.skip_steps": Trait.PER_RUN,
    "train.micro_batch": Trait.INCIDENTAL,
    "train.compile": Trait.INCIDENTAL,
    "train.max_skipped": Trait.INCIDENTAL,
    "objective.target": Trait.CODE,
    "objective.rewards": Trait.CODE,
    "objective.reward_*": Trait.INCIDENTAL,
    "rollout.target": Trait.CODE,
    **dict.fromkeys(("rollout.batch", "rollout.gather", "rollout.keep"), Trait.INCIDENTAL),
    "teacher.trust_remote_code": Trait.CODE,
    "teacher.quantize": Trait.FIXED,  # a checkpoint knows the teacher itself by its weights
    "teacher.offload": Trait.INCIDENTAL,
    "optim.name": Trait.FIXED,
    "optim.adamw_for": Trait.FIXED,
    "optim.lr": Trait.DERIVED,
    "optim.target": Trait.CODE,  # a checkpoint knows its optimizer by the class's name
    "callbacks": Trait.CODE,
    "vars.*": Trait.QUIET | Trait.INCIDENTAL,  # the keys that use them show what changed
    "fsdp.shard_dim": Trait.INCIDENTAL | Trait.CODE,
    "run.dir": _OF_ONE_LAUNCH,
    "run.trust_code": _OF_ONE_LAUNCH,
    "run.rewind": _OF_ONE_LAUNCH,
    "run.from_env": _OF_ONE_LAUNCH,
    "run.recipe": Trait.QUIET | Trait.INCIDENTAL | Trait.PER_RUN,
    "logger.run_name": Trait.INCIDENTAL | Trait.PER_RUN,
    "eval.tasks": Trait.INCIDENTAL | Trait.CODE,
    **{
        f"eval.{key}": Trait.INCIDENTAL
        for key in ("every", "limit", "fewshot", "chat", "max_length", "batch", "tasks_every")
    },
    **dict.fromkeys(("run.*", "mesh.*", "fsdp.*", "offload.*", "recompute.*"), Trait.INCIDENTAL),
    **dict.fromkeys(("checkpointing.*", "log.*", "logger.*", "profile.*"), Trait.INCIDENTAL),
    **dict.fromkeys(("sweep.*", "plan.*", "verify.*"), Trait.QUIET | Trait.INCIDENTAL),
}


@cache
def traits(key: str) -> Trait:
    """Return the traits of a dotted key, or of a whole group by its name."""
    for pattern, found in _TRAITS.items():
        if fnmatchcase(key, pattern) or pattern == f"{key}.*":
            return found
    return Trait.NONE


def imports_code(key: str, value: object) -> bool:
    """Return True if this value of the key imports code from outside meshlaunch and torch."""
    if key == "fsdp.shard_dim":
        return value not in ("first", "largest")
    if key == "eval.tasks" and isinstance(value, list):
        return any(map(is_task_file, value))
    if key == "objective.rewards" and isinstance(value, list):
        return any(target_of(entry) not in BUILT_IN_REWARDS for entry in value)
    if key == "optim.target" and re.fullmatch(r"torch\.optim\.[A-Z]\w+", str(value)):
        return False
    return Trait.CODE in traits(key) and bool(value)


def target_of(entry: Any) -> Any:
    """Return the code that an entry of `callbacks` or `objective.rewards` names."""
    return entry.get("target") if isinstance(entry, dict) else entry


def may_differ_between_nodes(key: str) -> bool:
    return key.startswith(_PER_NODE)


def without_paths(key: str, value: Any) -> Any:
    """Replace the paths in a key's value, since each node may keep its copy of a file in another place."""
    return _without_paths(value, key in _LOCATIONS)


def _without_paths(value: Any, is_location: bool) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item, is_location and key == "path") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item, is_location) for item in value]
    if not isinstance(value, str) or value in ("auto", "never"):
        return value
    if is_location or Path(value).is_absolute():
        return f"a path, to {value.partition('.py:')[2]}"
    return value
