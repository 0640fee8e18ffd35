"""Making a config's paths absolute, so that the stored config works from any folder."""

import glob
import os
from pathlib import Path
from typing import Any

from launcher.config.evaluation import is_task_file
from launcher.storage.remote import is_url

_PATH_NAMES = {"path", "eval_path", "tokenizer", "chat_template", "init_from", "base"}
_CODE_NAMES = {"target", "callbacks"}


def with_absolute_paths(value: Any, name: str = "") -> Any:
    """`value` is plain data, and `name` the last part of its key."""
    if name == "vars":
        return value
    if isinstance(value, dict):
        return {key: with_absolute_paths(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_absolute_paths(item, name) for item in value]
    if not isinstance(value, str) or value in ("", "bytes", "chatml") or is_url(value):
        return value
    if name in _CODE_NAMES and ".py:" in value:
        file, _, symbol = value.rpartition(":")
        return f"{_anchored(file)}:{symbol}"
    if name in _PATH_NAMES or (name == "tasks" and is_task_file(value)):
        return _anchored(value)
    if name == "cache_dir":
        return str(Path(expanded(value)).absolute())
    if name == "dir":
        return expanded(value)
    return value


def expanded(path: str) -> str:
    """With `~` replaced, as a shell would. pathlib raises at a `~name` that is no user's."""
    if path.startswith("~"):
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    return path


def _anchored(value: str) -> str:
    """What does not exist here may be a hub name, and stays."""
    path = Path(expanded(value))
    if os.path.exists(path) or any(glob.iglob(str(path), recursive=True)):  # noqa: PTH110, PTH207
        return str(path.absolute())
    return value
