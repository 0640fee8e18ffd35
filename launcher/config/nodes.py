"""Which keys may differ between the nodes of one job."""

from pathlib import Path
from typing import Any

# Each concerns one node alone, or only rank 0 uses it.
_PER_NODE = (
    *("run.dir", "run.nproc", "run.device", "run.time_limit", "run.trust_code", "run.from_env"),
    *("data.cache_dir", "logger.", "vars", "plan.", "sweep."),
)
# Rank 0's run or checkpoint is the one that all read, and the data are compared once they are open.
_LOCATIONS = ("resume", "train.init_from", "data.path", "data.eval_path", "data.mix", "data.eval_sets")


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
