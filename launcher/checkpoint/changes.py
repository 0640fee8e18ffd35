"""Comparing a checkpoint's config with the current one, and refusing changes that cannot be honoured."""

import json
from dataclasses import asdict, replace
from typing import Any

from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.config.keys import Trait, traits
from launcher.config.schema import Config
from launcher.storage.secrets import restored, storable

_FIXES = {
    "model": "Use the model that it was trained with.",
    "moe": "Leave it as it was.",
    "lora": "Keep its lora keys, or start a new run from it with train.init_from.",
}
_MISREAD = (
    " If it is that model, and has fp8 weights or transformers_weights in its config, a release before 0.2.0 "
    "misread it; start a new run."
)
_KNOWN_BY_CONTENT = ("data.", "model.path", "model.revision", "teacher.path", "teacher.revision")
_FREE_IN_A_STAGE = ("model.overrides", "model.added_tokens", "model.untie_head")


def describe_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Return a line for each key that a resume changes. Refuse a change that would make it another run."""
    lines = []
    for key, (old, new) in changed_keys(checkpoint, config).items():
        by_phase = Trait.PHASE in traits(key)
        if Trait.FIXED in traits(key) and not (by_phase and config.train.new_phase):
            phase = "continue in a new phase with train.new_phase=true, " if by_phase else ""
            raise UsageError(
                f"{key} is {new} now and was {old} in {checkpoint.path}. Leave it as it was, {phase}or start "
                f"a new run from its weights with train.init_from={checkpoint.path} and a new run.dir."
            )
        is_derived = key == "train.steps" and config.train.length_key != "steps"
        if Trait.QUIET not in traits(key) and not is_derived:
            lines.append(f"{key}: {_brief(old)} -> {_brief(new)}")
    return lines


def with_first_launch_values(config: Config, checkpoint: Checkpoint) -> Config:
    """Return the config with the values that the run derived for its unset keys at its first launch."""
    stored = _flatten(checkpoint.config)
    if config.train.min_epoch_steps and not config.train.new_phase:
        train = replace(config.train, global_batch=stored["train.global_batch"], min_epoch_steps=None)
        config = replace(config, train=train)
        if config.data.packing == "auto":
            config = replace(config, data=replace(config.data, packing=stored["data.packing"]))
    for key, value in _flatten(asdict(config)).items():
        if Trait.DERIVED in traits(key) and value is None and stored.get(key) is not None:
            section, _, name = key.partition(".")
            config = replace(config, **{section: replace(getattr(config, section), **{name: stored[key]})})
    return config


def changed_training_keys(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed key that decides what the steps compute.

    Files may move, so the keys that name data, models and code are left to the checks of their content.
    """
    unimportant = Trait.INCIDENTAL | Trait.QUIET | Trait.CODE
    return {
        key: values
        for key, values in changed_keys(checkpoint, config).items()
        if not unimportant & traits(key) and not key.startswith(_KNOWN_BY_CONTENT)
    }


def needs_a_phase(checkpoint: Checkpoint, config: Config) -> bool:
    """Return True if a changed key needs a new phase. Changes of data are found by their content instead."""
    return any(Trait.PHASE in traits(key) for key in changed_keys(checkpoint, config))


def check_same_model(checkpoint: Checkpoint, config: Config) -> None:
    """Refuse a config that the weights do not fit. The user may still stretch the rotary embeddings."""
    for key, (old, new) in changed_keys(checkpoint, config).items():
        if Trait.WEIGHTS in traits(key):
            fix = _FIXES[key.partition(".")[0]]
            raise UsageError(f"{key} is {new} now and was {old} in {checkpoint.path}. {fix}")


def check_same_phase(checkpoint: Checkpoint, newest: dict[str, Any]) -> None:
    """Refuse to fall back to an older checkpoint whose RoPE differs from the damaged `newest` config."""
    for key in ("rope_theta", "rope_scaling"):
        if checkpoint.config["model"].get(key) != newest["model"].get(key):
            raise UsageError(
                f"The newest checkpoint is damaged, and the one before it has another model.{key}. "
                f"To use that one with its own settings, name it: {checkpoint.path}."
            )


def check_same_shape(source: Checkpoint, config: Config) -> None:
    """Refuse a new stage whose model contradicts the weights that it starts from."""
    for key, (old, new) in changed_keys(source, config).items():
        # As with an export, overrides are the user's affair as long as the weights fit.
        if key.startswith("model.") and Trait.WEIGHTS in traits(key) and key not in _FREE_IN_A_STAGE:
            raise UsageError(
                f"{key} is {new} now and was {old} in {source.path}. Leave it out: a run that starts from "
                "another takes its model."
            )


def check_same_source(checkpoint: Checkpoint, source: dict[str, Any]) -> None:
    """Refuse a base model whose `ModelSpec.identity` has changed since the checkpoint. It may have moved."""
    for key in sorted(source.keys() | checkpoint.source.keys()):
        new, old = source.get(key), checkpoint.source.get(key)
        if new != old:
            hint = _MISREAD if "frozen weights" in key else ""
            raise UsageError(
                f"The model's {key} is {new} now and was {old} in {checkpoint.path}. "
                f"Set model.path or model.target to the model that it was trained from.{hint}"
            )


def changed_keys(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each changed key. A key that was not stored had its default."""
    old, new = _flatten(asdict(Config())) | _flatten(checkpoint.config), _flatten(asdict(config))
    shown, from_here = _flatten(storable(config)), _flatten(restored(checkpoint.config))
    return {
        key: (old.get(key), shown[key])
        for key, value in new.items()
        if _brief(old.get(key)) not in (_brief(value), _brief(shown[key]))
        and (key not in from_here or _brief(from_here[key]) != _brief(value))
    }


def _brief(value: Any) -> Any:
    """Return a value without the unset keys of a list's entries, such as the parts of data.mix."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [{key: item for key, item in entry.items() if item is not None} for entry in value]
    return value


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's values by their `group.key` names. A value that is a mapping is not flattened."""
    flat: dict[str, Any] = {}
    for group, content in json.loads(json.dumps(config, default=str)).items():  # tuples become lists
        if isinstance(content, dict):
            flat |= {f"{group}.{key}": value for key, value in content.items()}
        else:
            flat[group] = content
    return flat
