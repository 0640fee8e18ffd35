"""What differs between a checkpoint's config and the one that resumes it, and whether it can be honoured."""

import json
from dataclasses import asdict
from fnmatch import fnmatch
from typing import Any

from launcher.checkpoint.state import Checkpoint
from launcher.config.schema import Config
from launcher.errors import UsageError

# The data are judged by their content instead, when the loader seeks: files may move.
_MODEL = ("model.*", "lora.*")
_COURSE = ("seed", "train.seq_len", "train.global_batch", "optim.name")
_FREE = ("model.path", "model.target", "model.init_std", "model.trust_remote_code")
_UNREMARKABLE = (
    *("resume", "run.dir", "run.trust_code", "train.stop_at", "train.init_from"),
    *("sweep.*", "plan.*", "verify.*"),
)


def describe_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """One line for each change. Raises UsageError at one that would make this another run."""
    changes = _differences(checkpoint, config)
    cure = f"Leave it as it was, or start a new run from its weights with train.init_from={checkpoint.path}"
    _refuse(changes, _MODEL + _COURSE, checkpoint, f"{cure} and a new run.dir.")
    return [f"{key}: {old} -> {new}" for key, (old, new) in changes.items() if not _among(key, _UNREMARKABLE)]


def check_same_model(checkpoint: Checkpoint, config: Config) -> None:
    """For a use of the weights alone, which may stretch the rotary embeddings."""
    changes = {k: v for k, v in _differences(checkpoint, config).items() if not k.startswith("model.rope_")}
    _refuse(changes, ("model.*",), checkpoint, "Use the model that it was trained with.")
    cure = "Keep its lora keys; or export it, and start from that folder with model=hf model.path=FOLDER."
    _refuse(changes, ("lora.rank", "lora.alpha", "lora.targets"), checkpoint, cure)


def check_same_source(checkpoint: Checkpoint, source: dict[str, Any]) -> None:
    """A model's folder may move. What it holds may not change."""
    for key in sorted(source.keys() | checkpoint.source.keys()):
        if (new := source.get(key)) != (old := checkpoint.source.get(key)):
            raise UsageError(
                f"The model's {key} is {new} now and was {old} in {checkpoint.path}. "
                "Set model.path or model.target to the model that it was trained from."
            )


def _refuse(
    changes: dict[str, tuple[Any, Any]], keys: tuple[str, ...], checkpoint: Checkpoint, cure: str
) -> None:
    for key, (old, new) in changes.items():
        if _among(key, keys) and key not in _FREE:
            raise UsageError(f"{key} is {new} now and was {old} in {checkpoint.path}. {cure}")


def _differences(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """A key that the checkpoint's release did not have counts as having had its default."""
    old, new = _flatten(asdict(Config())) | _flatten(checkpoint.config), _flatten(asdict(config))
    return {key: (old[key], value) for key, value in new.items() if old[key] != value}


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Down to the keys of the schema and no further: a mapping that is one key's value stays whole."""
    flat = {}
    for group, content in json.loads(json.dumps(config, default=str)).items():  # tuples become lists
        keys = (
            {f"{group}.{key}": v for key, v in content.items()}
            if isinstance(content, dict)
            else {group: content}
        )
        flat.update(keys)
    return flat


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)
