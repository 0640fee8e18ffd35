"""Keys that say one thing in different ways, such as a run's length. The one that was set last decides."""

from typing import Any

# By section. The first key of a set always has a value, and any other that is set takes its place.
EXCLUSIVE_KEYS = [
    ("train", ("steps", "epochs", "tokens")),
    ("train", ("global_batch", "min_epoch_steps")),
    ("schedule", ("decay_fraction", "decay_steps")),
]


def settle_replacement(config: Any, section: str, previous: dict[str, Any] | None) -> None:
    """Let a key that `dataclasses.replace` has just set win over those that it excludes.

    `replace` hands a section's `_previous` on to its copy, which can thus tell what was changed. To change
    keys without this rule, pass `_previous=None`.
    """
    sets = [names for owner, names in EXCLUSIVE_KEYS if owner == section]
    for names in sets:
        changed = [name for name in names if previous and getattr(config, name) not in (None, previous[name])]
        for name in names[1:]:
            if changed and name not in changed:
                object.__setattr__(config, name, None)
    object.__setattr__(config, "_previous", {name: getattr(config, name) for names in sets for name in names})
