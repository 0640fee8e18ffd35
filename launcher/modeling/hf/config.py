"""Building the config.json for the export of a run with a `model.path`, for both transformers 4 and 5."""

import copy
from dataclasses import replace
from typing import Any

from launcher.modeling.source import ModelFolder, language_config, rope_settings
from launcher.modeling.weight_files import QUANTIZATION_KEYS

Json = dict[str, Any]

# Version 5 keeps all of RoPE in `rope_parameters`. Version 4 passes over that key, and reads these.
_THETA = {"gpt_neox": "rotary_emb_base", "gpt_neox_japanese": "rotary_emb_base"}
_SHARE = {"gpt_neox": "rotary_pct", "gpt_neox_japanese": "rotary_pct"}
_LONGROPE = ("short_factor", "long_factor")


def published_config(source: ModelFolder, settings: Any, seq_len: int) -> Json:
    """Return the source's config.json with the run's changes. `settings` is the language model's config."""
    as_published = replace(source.model, overrides={}, rope_theta=None, rope_scaling=None)
    original = ModelFolder(as_published).config()
    before, now = language_config(original).to_dict(), settings.to_dict()
    stated = source.stated_text(original)
    changed = {key: value for key, value in now.items() if key not in before or before[key] != value}
    aliases = {
        alias: getattr(settings, alias) for alias, key in settings.attribute_map.items() if key in changed
    }
    config = settings.to_diff_dict() | stated | changed
    config |= {alias: value for alias, value in aliases.items() if alias in config}
    config = as_exported(config, source)
    config["transformers_version"] = now["transformers_version"]
    if not rope_settings(settings):
        return config
    config["max_position_embeddings"] = max(settings.max_position_embeddings, seq_len)
    return _with_rope(config, settings, keep_parameters="rope_parameters" in stated)


def as_exported(config: Json, source: ModelFolder) -> Json:
    """Return a config without the keys that describe the source's files, which an export does not have."""
    dropped = {"_name_or_path", "transformers_weights", "configuration_files", *QUANTIZATION_KEYS}
    if not source.model.trust_remote_code:  # the run used transformers' own class
        dropped.add("auto_map")
    return {key: value for key, value in config.items() if key not in dropped}


def _with_rope(config: Json, settings: Any, *, keep_parameters: bool) -> Json:
    """Return the config with RoPE under version 4's keys, and under `rope_parameters` too if needed.

    Version 5 reads the older keys as well, so reading a candidate back shows whether they are enough.
    """
    parameters = {"rope_parameters": settings.rope_parameters}
    config = {key: value for key, value in config.items() if key not in parameters}
    older = _older_rope_keys(settings)
    for candidate in (older | config, config | older):  # the source's own wording, if it still holds
        if _reads_as(candidate, settings):
            return candidate | parameters if keep_parameters else candidate
    both = config | older | parameters
    if _reads_as(both, settings):
        return both
    return {key: value for key, value in config.items() if key not in older} | parameters


def _older_rope_keys(settings: Any) -> Json:
    kind, ropes = settings.model_type, rope_settings(settings)
    rope = dict(ropes.get("full_attention") or next(iter(ropes.values())))
    keys = {_THETA.get(kind, "rope_theta"): rope.pop("rope_theta", None)}
    if "partial_rotary_factor" in rope:
        keys[_SHARE.get(kind, "partial_rotary_factor")] = rope.pop("partial_rotary_factor")
    if kind.startswith("gemma") and "sliding_attention" in ropes:
        keys["rope_local_base_freq"] = ropes["sliding_attention"].get("rope_theta")
    if rope.get("rope_type", "default") == "default":
        return keys | {"rope_scaling": None}
    if kind == "phi3" and rope["rope_type"] == "longrope":  # it takes these three keys and no other
        rope = {"type": "longrope", **{key: rope[key] for key in _LONGROPE}}
    return keys | {"rope_scaling": rope}


def _reads_as(config: Json, settings: Any) -> bool:
    """Return True if transformers reads the same RoPE from this config.json as `settings` has."""
    try:
        read = type(settings).from_dict(copy.deepcopy(config))
    except Exception:  # each model has checks of its own
        return False
    return _comparable_rope(read) == _comparable_rope(settings)


def _comparable_rope(settings: Any) -> dict[str, Json]:
    """Return the RoPE settings without `type`, which is an older name of `rope_type`."""
    return {
        layers: {key: value for key, value in rope.items() if key != "type"}
        for layers, rope in rope_settings(settings).items()
    }
