"""Bringing what earlier releases stored to today's formats.

A migration runs when something stored is opened. It works on plain data in memory, and leaves the files as
they are. Old fp8 tensors need torch, and are read by checkpoint/wrapped.py.

| format          | release 8a287a3 | release d7c7cb6 | today |
|-----------------|-----------------|-----------------|-------|
| state.json      | 1 (not stated)  | 1 (not stated)  | 2     |
| data position   | 1               | 3               | 4     |
| tokenisation    | 1               | 2               | 3     |
| sweep.json      | 1               | 1               | 2     |
"""

import copy
import hashlib
import json
import pickletools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml

from launcher.common.errors import UsageError
from launcher.storage.files import Location, digest

STATE_VERSION = 2
POSITION_VERSION = 4
SWEEP_VERSION = 2
# Raise this whenever the same input can give other tokens or labels. Cached tokens are then made anew, and a
# stored run whose tokens differ continues as a new phase.
TOKENISATION_VERSION = 3

# The releases ignored an adapter beside a model's weights, and tensors that the model had no place for.
# A run that began so must stay that model, above all under LoRA, which reads its base at every launch.
_AS_READ_THEN = {"model.use_adapter": False, "model.skip_tensors": ["*"]}

# A request in starts.jsonl that states no version is a hash of the settings that differed from these.
RELEASED_DEFAULTS = {
    "optim.lr": 3e-3,
    "data.packing": "concat",
    "data.overlong": "split",
    "data.eval_fraction": 0.01,
    "lora.dropout": 0.0,
    **_AS_READ_THEN,
}

Json = dict[str, Any]

_REMOVED_KEYS = ("data.rules", "moe.rules")
_EXPERT_STACK = re.compile(r"model\..*\.(gate_up_proj|up_proj|down_proj)")
_ADAPTED_LAYER = re.compile(r"model\.(.*)\.lora_(?:embedding_)?A\b.*")
# Entries of lora.targets that now name experts or routers as well as linear layers.
_NAMES_OF_EXPERTS = {"gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "gate", "router"}


def upgrade_config(config: Json, checkpoint: Callable[[], Location | None]) -> Json:
    """Return a stored config in today's keys. `checkpoint` finds one of the same run, if there is one."""
    model = config.get("model")
    if isinstance(model, dict) and model.get("path") and "use_adapter" not in model:
        added = {key.removeprefix("model."): copy.copy(value) for key, value in _AS_READ_THEN.items()}
        config = config | {"model": model | added}
    moe = config.get("moe")
    if isinstance(moe, dict) and "rules" not in moe:
        return config
    config = copy.deepcopy(config)
    for key, value in _expert_settings(checkpoint()).items():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = value
    return without_removed_keys(config)


def without_removed_keys(config: dict[Any, Any]) -> Json:
    """Return a config that a release wrote, or a copy of one, without the keys that no longer exist."""
    config = copy.deepcopy(config)
    for key in _REMOVED_KEYS:
        section, name = key.split(".")
        if isinstance(config.get(section), dict):
            config[section].pop(name, None)
    return config


def _expert_settings(checkpoint: Location | None) -> Json:
    """Return the keys with which an MoE of the first release trains as it did.

    That release balanced no experts, and applied neither LoRA nor Muon to them.
    """
    if checkpoint is None:
        return {}
    with suppress(OSError, ValueError, yaml.YAMLError):  # the check of the manifest reports the damage
        state = json.loads((checkpoint / "state.json").read_bytes())
        if "version" in state or state.get("moe_rules") == 2:
            return {}
        config = yaml.safe_load((checkpoint / "config.yaml").read_bytes())
        tensors = _strings_in_pickle((checkpoint / ".metadata").read_bytes())
        stacks = {f"*.{match[1]}" for match in map(_EXPERT_STACK.fullmatch, tensors) if match}
        if not (stacks or config["model"].get("experts") or "expert" in json.dumps(state.get("source"))):
            return {}

        settings: Json = {}
        if config.get("moe", {}).get("balance", "auto") == "auto":
            settings["moe.balance"] = "none"
        if stacks and config["optim"]["name"] == "muon":
            settings["optim.adamw_for"] = sorted(stacks)
        targets = {target.rpartition(".")[2] for target in config["lora"]["targets"] or ()}
        if config["lora"]["rank"] and (not targets or targets & _NAMES_OF_EXPERTS):
            layers = {match[1] for match in map(_ADAPTED_LAYER.fullmatch, tensors) if match}
            settings["lora.targets"] = sorted(layers)
        return settings
    return {}


def _strings_in_pickle(content: bytes) -> set[str]:
    """Return the strings in a pickle without loading it. In DCP's metadata they include the tensor names."""
    return {value for _, value, _ in pickletools.genops(content) if isinstance(value, str)}


def upgrade_state(state: Json, config: Json, checkpoint: Location) -> Json:
    """Return the content of a checkpoint's state.json in today's format. `config` is the checkpoint's."""
    _check_version(checkpoint / "state.json", state.get("version", 1), STATE_VERSION)
    _check_version(checkpoint / "state.json", state["data"]["version"], POSITION_VERSION)
    if "version" in state:
        return state
    progress = state["progress"]
    rows = progress["step"] * config["train"]["global_batch"]  # before batch ramps and phases
    return {
        "version": STATE_VERSION,
        "progress": {"rows": rows, "phases": [], **progress},
        "vocab_size": state["vocab_size"],
        "chat": state["chat"],
        "data": _upgrade_position(state["data"], config),
        "source": state.get("source", {}),
        "optimizer": state.get("optimizer", {}),
        "named": {"callbacks": state.get("callbacks", {})},
    }


def _upgrade_position(position: Json, config: Json) -> Json:
    added = {
        "seq_len": config["train"]["seq_len"],
        "weights": [part["weight"] for part in config["data"]["mix"]] or [1.0],
        "first_row": 0,
        "resting": [],
        "splits": [],
        "separation": None,  # validation examples were not removed from the training data
    }
    position = added | position | {"version": POSITION_VERSION}
    position["tokenisation"] = position.pop("rules", 1)
    packing = position["settings"]["packing"]
    position["sources"] = [
        {"first": {"order": number, "index": 0, "cursor": None}, "packing": packing, **source}
        for number, source in enumerate(position["sources"])
    ]
    return position


@dataclass(frozen=True)
class SourceFacts:
    """The facts from which earlier releases computed a source's cache key and its name in a data position."""

    identity: str  # of a source that is not files
    formats: list[str | None]  # of its files
    file_hashes: Any
    data: Mapping[str, Any]  # the `data` keys
    kind: str
    fields: list[str]
    tokenizer: str | None
    frames_text: bool  # whether the tokenizer has a BOS token, or an end token that a text can spell out
    has_new_end_token: bool  # whether that is from outside the tokenizer's files, where no release looked
    chat: bool
    seq_len: int


def released_stream_names(facts: SourceFacts, shards: int, start: tuple[int, int]) -> set[str]:
    """Return the names under which a released data position may know this stream."""
    return {
        digest(source, shards, encoder, facts.data["text_unit"], start)[:16]
        for tokenisation in (1, 2)
        for source, encoder in _released_identities(facts, tokenisation)
    }


def released_token_key(facts: SourceFacts) -> list[Any] | None:
    """Return the cache key under which a release kept this source's tokens, if they are still right.

    That holds for plain text outside CSV files, which is what large corpora are.
    """
    if facts.kind != "text" or "csv" in facts.formats or facts.has_new_end_token:
        return None
    source, encoder = _released_identities(facts, tokenisation=2)[0]
    reading = [facts.data[key] for key in ("text_unit", "encoding", "skip_bad_rows", "max_record_mb")]
    return [source, reading, encoder]


def _released_identities(facts: SourceFacts, tokenisation: int) -> list[tuple[str, list[Any]]]:
    """Return the possible identities of the source and of its encoder under a released tokenisation."""
    data, source = facts.data, facts.identity
    if facts.formats:
        parts = [facts.formats, facts.file_hashes]
        if "csv" in facts.formats and not (tokenisation == 1 and data["quoting"]):
            parts.append({"first rules": tokenisation == 1, "quoting": bool(data["quoting"])})
        if "json" in facts.formats and data["skip_bad_rows"] and tokenisation == 2:
            parts.append({"depth": 100})
        source = digest(*parts)
    limit = None if data["overlong"] == "split" else facts.seq_len
    encoder = [facts.kind, facts.fields, facts.tokenizer, facts.chat, data["overlong"], limit]
    if tokenisation == 1 or (facts.kind == "text" and not facts.frames_text):
        return [(source, encoder)]
    pairs = [{"pairs": 1, "seq_len": facts.seq_len}] if facts.kind == "preference" else []
    options = [{"rules": 2, "args": data["template_args"], "gap": gap} for gap in ("", "\n\n")]
    return [(source, [*encoder, option, *pairs]) for option in options]


def rename_sources(position: Json, names: Mapping[str, str]) -> Json:
    """Return a data position in which the sources in `names` go by their new names."""

    def renamed(sources: list[Json]) -> list[Json]:
        return [source | {"content": names.get(source["content"], source["content"])} for source in sources]

    return position | {"sources": renamed(position["sources"]), "resting": renamed(position["resting"])}


def keeps_unlabelled_parts(position: Json) -> bool:
    """Return True if the run trained on parts of a split example that have no label, which we now drop."""
    return position["tokenisation"] == 1


def has_other_validation(changes: Mapping[str, tuple[Any, Any]]) -> bool:
    """Return True if changed keys, each with its old and new value, change what the validation loss measures.

    This is for a launch by a release, which stored no hash of its validation data.
    """
    for key, (old, new) in changes.items():
        names = {PurePath(str(value)).name for value in (old, new)}
        is_moved = key in ("data.eval_path", "objective.target") and len(names) == 1
        if key.startswith(("data.eval_", "objective.")) and not is_moved:
            return True
    return False


def upgrade_sweep(manifest: Json, file: Location, checkpoint_of: Callable[[str], Location | None]) -> Json:
    """Return the content of sweep.json in today's format. `checkpoint_of` finds a job's newest checkpoint.

    Version 1 lacks a job's `options`, `inputs` and `tokenizer`, and the sweep's `latest`, `inputs` and
    `limits`. These cannot be recovered, and take their defaults.
    """
    version = manifest.get("format_version", 1)
    _check_version(file, version, SWEEP_VERSION)
    if version == SWEEP_VERSION:
        return manifest
    manifest = copy.deepcopy(manifest) | {"format_version": SWEEP_VERSION}
    if manifest["objective"] == "eval_loss":  # it was the default, and `auto` takes it wherever it compares
        manifest["objective"] = "auto"
    jobs = manifest.get("jobs", [])
    for settings in (manifest["common"], *(job["settings"] for job in jobs)):
        for key in _REMOVED_KEYS:
            settings.pop(key, None)
    for job in jobs:
        job["settings"] |= _expert_settings(checkpoint_of(job["name"]))
    return manifest


def checksums_of_edited_code(launch: Json, targets: Mapping[str, str]) -> dict[str, str]:
    """Return, by key, the checksums that a job's `launch` record has of code files that were edited since.

    A sweep of version 1 kept no hashes of its inputs. `targets` are `file.py:Name` by config key.
    """
    checksums, edited = launch.get("code"), {}
    if not isinstance(checksums, dict):
        return {}
    for key, target in targets.items():
        file, checksum = Path(target.rpartition(":")[0]), checksums.get(key)
        if checksum and file.is_file() and checksum != hashlib.sha256(file.read_bytes()).hexdigest():
            edited[key] = str(checksum)
    return edited


def _check_version(file: Location, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(f"{file} was written by a later release; upgrade meshlaunch.")
