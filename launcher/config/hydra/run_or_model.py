"""The config for commands that take either a run or a model: an export, an adapter or a hub name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.hydra.overrides import from_mapping
from launcher.config.parse import expanded
from launcher.config.schema import Config
from launcher.config.stored import RESUME_MODES
from launcher.storage.files import location

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def load_run_or_model(
    name: str | Path, overrides: Sequence[str] = (), config_dir: str | None = None
) -> Config:
    """Return a run's stored config, or for a model a config whose `model.path` names it."""
    path = model_path(name)
    if path is None:
        return load_stored_config(name, overrides, config_dir=config_dir)
    model = str(from_mapping({"model.path": path})[0].input_line)
    return load_config([*overrides, "model=hf", model], config_dir=config_dir)


def is_run(config: Config) -> bool:
    """Return True if the config names a run or a checkpoint, and False if it names only a model."""
    return config.resume not in RESUME_MODES


def check_has_data_to_score(config: Config) -> None:
    """Refuse to evaluate a model that has no run, and so no data, unless the config names some."""
    data = config.data
    has_data = data.source != "stdlib" or data.eval_path or data.eval_sets or config.eval.tasks
    if not (is_run(config) or has_data):
        raise UsageError(
            "A model with no run has no data; add data=files data.eval_path=FILE, or eval.tasks=[NAME]."
        )


def model_path(name: str | Path) -> str | None:
    """Return the `model.path` that a name stands for, or None if it is to be opened as a run.

    OWNER/NAME is a hub name unless OWNER is a folder, so that `runs/typo` is reported as a missing run.
    """
    on_hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if on_hub and on_hub[1] not in ("runs", "sweeps") and not Path(on_hub[1]).exists():
        return on_hub[0]
    folder = location(expanded(str(name)))
    with suppress(OSError):  # opening it as a run names the cause
        has_model = any((folder / file).exists() for file in ("config.json", "adapter_config.json"))
        if has_model and not (folder / "config.yaml").exists():
            return str(folder)
    return None
