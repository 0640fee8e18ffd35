"""What differs between a checkpoint's config and the one that resumes it, and whether it can be honoured."""

import json
from dataclasses import asdict
from typing import Any

from launcher.checkpoint.state import Checkpoint
from launcher.config.keys import Trait, traits
from launcher.config.schema import Config
from launcher.errors import UsageError
from launcher.storage.secrets import restored, storable

_CURES = {
    "model": "Use the model that it was trained with.",
    "moe": "Leave it as it was.",
    "lora": "Keep its lora keys; or export it, and start from that folder with model=hf model.path=FOLDER.",
}


def describe_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """One line for each change. Raises UsageError at one that would make this another run."""
    lines = []
    for key, (old, new) in _differences(checkpoint, config).items():
        if Trait.FIXED in traits(key):
            raise UsageError(
                f"{key} is {new} now and was {old} in {checkpoint.path}. Leave it as it was, or start a new "
                f"run from its weights with train.init_from={checkpoint.path} and a new run.dir."
            )
        is_derived = key == "train.steps" and config.train.length_key != "steps"
        if Trait.QUIET not in traits(key) and not is_derived:
            lines.append(f"{key}: {old} -> {new}")
    return lines


def check_same_model(checkpoint: Checkpoint, config: Config) -> None:
    """For a use of the weights alone, which may stretch the rotary embeddings."""
    for key, (old, new) in _differences(checkpoint, config).items():
        if Trait.WEIGHTS in traits(key):
            cure = _CURES[key.partition(".")[0]]
            raise UsageError(f"{key} is {new} now and was {old} in {checkpoint.path}. {cure}")


def check_same_source(checkpoint: Checkpoint, source: dict[str, Any]) -> None:
    """A model's folder may move. What it holds may not change."""
    for key in sorted(source.keys() | checkpoint.source.keys()):
        if (new := source.get(key)) != (old := checkpoint.source.get(key)):
            raise UsageError(
                f"The model's {key} is {new} now and was {old} in {checkpoint.path}. "
                "Set model.path or model.target to the model that it was trained from."
            )


def _differences(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """A key that the checkpoint's release did not have counts as having had its default."""
    old, new = _flatten(asdict(Config())) | _flatten(checkpoint.config), _flatten(asdict(config))
    shown, from_here = _flatten(storable(config)), _flatten(restored(checkpoint.config))
    return {
        key: (old.get(key), shown[key])
        for key, value in new.items()
        if old.get(key) not in (value, shown[key]) and (key not in from_here or from_here[key] != value)
    }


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
