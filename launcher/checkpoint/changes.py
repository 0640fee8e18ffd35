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
        by_phase = Trait.PHASE in traits(key)
        if Trait.FIXED in traits(key) and not (by_phase and config.train.new_phase):
            phase = "go on in a new phase with train.new_phase=true, " * by_phase
            raise UsageError(
                f"{key} is {new} now and was {old} in {checkpoint.path}. Leave it as it was, {phase}or start "
                f"a new run from its weights with train.init_from={checkpoint.path} and a new run.dir."
            )
        is_derived = key == "train.steps" and config.train.length_key != "steps"
        if Trait.QUIET not in traits(key) and not is_derived:
            lines.append(f"{key}: {_brief(old)} -> {_brief(new)}")
    return lines


def needs_a_phase(checkpoint: Checkpoint, config: Config) -> bool:
    """For other reasons than the data, which are judged by their content."""
    return any(Trait.PHASE in traits(key) for key in _differences(checkpoint, config))


def check_same_model(checkpoint: Checkpoint, config: Config) -> None:
    """For a use of the weights alone, which may stretch the rotary embeddings."""
    for key, (old, new) in _differences(checkpoint, config).items():
        if Trait.WEIGHTS in traits(key):
            cure = _CURES[key.partition(".")[0]]
            raise UsageError(f"{key} is {new} now and was {old} in {checkpoint.path}. {cure}")


def unset_rope_keys(checkpoint: Checkpoint, config: Config) -> list[str]:
    """A line for each that the weights were trained with, and that a new run from them may have forgotten."""
    return [
        f"{key} is unset, and these weights were trained with {old}. To keep their context, set it again."
        for key, (old, new) in _differences(checkpoint, config).items()
        if key.startswith("model.rope_") and new is None
    ]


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


def _brief(value: Any) -> Any:
    """Without the unset keys of a list's entries, such as the parts of a mixture."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [{key: item for key, item in entry.items() if item is not None} for entry in value]
    return value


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
