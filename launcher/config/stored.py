"""Using the stored config of a run: reading it, what a later stage takes from it, and what needs consent.

A stage (`train.init_from`) starts from everything that an export of its source would hold: the model, the
tokenizer and the chat template. Stored settings that reach outside the run, such as code to import or a wandb
project, count only with the user's consent.
"""

import copy
import hashlib
import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.data import CHATML_TOKENS
from launcher.config.hydra.limits import check_yaml
from launcher.config.keys import Trait, imports_code, traits
from launcher.config.mesh import DIMENSIONS, MeshConfig
from launcher.config.model import LoraConfig
from launcher.config.parse import flatten, schema_keys
from launcher.config.schema import Config
from launcher.storage.files import location, user_cache
from launcher.storage.results import phase_starts
from launcher.storage.rundir import RunDirectory, locate, read_stored_config, use_kept_inputs

Stored = dict[str, Any]  # a stored config, as plain data
RESUME_MODES = ("auto", "never")  # the values of `resume` that are not paths
_TOKENIZER_KEYS = ("data.tokenizer", "data.chat_template", "data.template_args", "data.eos_token")
ADAPTER_KEYS = ("rank", "alpha", "targets", "modules_to_save", "quantize")


def is_run_config(file: Path) -> bool:
    """Return True if a run wrote this file, and it still lies in that run's directory or checkpoint."""
    run = RunDirectory(file.parent)
    return file == run.config_file and (run.starts_file.exists() or (run.path / "manifest.json").exists())


def read_inherited(path: str) -> dict[str, Any]:
    """Return the stored config of a run or checkpoint, less the keys that belong to one launch."""
    run, checkpoint = locate(path)
    file = RunDirectory(checkpoint or run.path).config_file
    with suppress(OSError, yaml.YAMLError):  # then another copy is read
        check_yaml(str(file), file.read_bytes())
    config = without_trait(read_stored_config(path), Trait.PER_LAUNCH)
    if "WORLD_SIZE" in os.environ:  # torchrun has started the ranks
        config.get("run", {}).pop("nproc", None)
    with suppress(OSError):  # then the missing path is reported where it is opened
        use_kept_inputs(config, run)
    return config


def without_trait(stored: dict[str, Any], trait: Trait) -> dict[str, Any]:
    """Return a copy of a stored config without the keys that have this trait."""
    config = copy.deepcopy(stored)
    for key in schema_keys():
        section, _, name = key.rpartition(".")
        holder = config.get(section) if section else config
        if trait & traits(key) and isinstance(holder, dict):
            holder.pop(name, None)
    return config


def read_for_resume(path: str) -> dict[str, Any]:
    """Return the config with which a run continues from `path`: the run, or one of its checkpoints."""
    config, (run, checkpoint) = read_inherited(path), locate(path)
    if checkpoint and run.config_file.exists():  # an old checkpoint must not undo what the run now keeps
        config["checkpointing"] = read_stored_config(run.path).get("checkpointing", {})
    elif not checkpoint and max(run.checkpoints(), default=None) in phase_starts(run)[-1:]:
        config["train"]["new_phase"] = True  # the last phase has yet to save, so it begins again
    return config


def read_for_weights(path: str) -> dict[str, Any]:
    """Return the config that the weights at `path` were trained with. A run's own may be of a later phase."""
    run, named = locate(path)
    newest = None if named else run.newest_checkpoint()
    return read_inherited(str(newest or path))


def read_earlier_stage(init_from: str) -> dict[str, Any] | None:
    """Return the config under `train.init_from`, or None if that is no folder, which the launch refuses."""
    with suppress(OSError):  # the launch reports the cause
        if location(init_from).is_dir():
            return read_for_weights(init_from)
    return None


def has_checkpoint(run_dir: str) -> bool:
    """Return True if the directory holds a run, which a command with this `run.dir` resumes."""
    with suppress(OSError):  # the launch reports the cause
        run = RunDirectory(run_dir)
        return any((folder / "manifest.json").exists() for folder in run.checkpoints().values())
    return False


def with_fitting_mesh(config: Config, stated: Collection[str]) -> Config:
    """Set stored mesh degrees that do not fit the world size to `auto`. Those in `stated` are kept."""
    world = int(os.environ.get("WORLD_SIZE") or config.run.nproc or 1)
    if _fits(config.mesh, world):
        return config
    free = [name for name in DIMENSIONS if f"mesh.{name}" not in stated]
    loose: dict[str, Any] = {name: "auto" for name in free if getattr(config.mesh, name) not in (1, "auto")}
    if "shard" in free and not loose:
        loose["shard"] = "auto"
    if "mesh.ep" not in stated and config.mesh.ep not in (1, "auto"):
        if config.mesh.shard == "auto":
            loose.pop("shard", None)
        loose["ep"] = "auto"
    mesh = replace(config.mesh, **loose)
    if not _fits(mesh, world):
        return config
    was = ", ".join(f"mesh.{name}={getattr(config.mesh, name)}" for name in loose)
    say(f"The stored {was} does not fit a world of {world}, and becomes auto.")
    return replace(config, mesh=mesh)


def _fits(mesh: MeshConfig, world: int) -> bool:
    try:
        mesh.fit(world)
    except UsageError:
        return False
    return True


def carried_keys(*, with_adapters: bool) -> list[str]:
    """Return the keys that a stage on other data takes over. `with_adapters` if both stages use LoRA."""
    keys = [key for key in schema_keys() if key.startswith("model.")]
    if with_adapters:
        keys += [f"lora.{name}" for name in ADAPTER_KEYS]
    return [*keys, *_TOKENIZER_KEYS]


def continues_adapters(config: Config, source: Stored) -> bool:
    """Return True if the stage trains the source's own LoRA adapters. Otherwise any are merged."""
    old, new = asdict(LoraConfig()) | source["lora"], asdict(config.lora)
    old_ids = old["token_ids"] or []
    keeps_tokens = new["token_ids"] is None or new["token_ids"][: len(old_ids)] == old_ids
    is_alike = all(old[name] == new[name] for name in ADAPTER_KEYS)
    return bool(config.lora.rank) and is_alike and keeps_tokens


def as_stage_of(config: Config, source: Stored) -> Config:
    """Fill in what the source's config decides: the tokens that it added, and where LoRA's base is kept."""
    model = replace(config.model, added_tokens=added_tokens(source) or None)
    if source["model"].get("untie_head"):
        model = replace(model, untie_head=True)
    lora = config.lora
    if lora.rank and (source["lora"].get("save_base") or not continues_adapters(config, source)):
        lora = replace(lora, save_base=True)
    return replace(config, model=model, lora=lora)


def added_tokens(stored: Stored) -> list[str]:
    """Return the tokens that a run and its earlier stages added, in the order of their ids."""
    data = stored["data"]
    of_template = CHATML_TOKENS if data.get("chat_template") == "chatml" else ()
    earlier = stored["model"].get("added_tokens") or ()
    return list(dict.fromkeys([*earlier, *of_template, *data.get("special_tokens", ())]))


def with_consent(config: Config, stated: Collection[str], run: str | None, *, training: bool) -> Config:
    """Return the config, unless it inherits code or a wandb project from `run` without the user's consent.

    `stated` are the keys that the command sets itself.
    """
    if config.run.trust_code:
        return config
    for key, value in flatten(asdict(config)).items():
        if imports_code(key, value) and key not in stated:
            raise UsageError(
                f"The stored config has {key}={value}, which imports code from outside meshlaunch. "
                f"If you trust it, add run.trust_code=true; or set {key} yourself."
            )
    if training:
        _check_logger(config, stated, run)
    return _with_own_cache(config, stated)


def remember_destinations(config: Config) -> None:
    """Record the user's consent to the wandb project and the token cache that this run uses."""
    if "wandb" in config.logger.names:
        _remember_consent(*_wandb_destination(config, config.run.dir))
    if config.data.cache_dir:
        _remember_consent("cache", config.data.cache_dir)


def _check_logger(config: Config, stated: Collection[str], run: str | None) -> None:
    logger = config.logger
    if "wandb" not in logger.names or _has_consent(*_wandb_destination(config, run)):
        return
    missing = [] if "logger.name" in stated else [f"logger={_as_option(logger.names)}"]
    if logger.entity and "logger.entity" not in stated:
        missing.append(f"logger.entity={logger.entity}")
    if missing:
        raise UsageError(
            f"The stored config sends the run's settings and metrics to the wandb project {logger.project} "
            f"of {logger.entity or 'your account'}. To agree, add {' '.join(missing)}; or add logger=none."
        )


def _as_option(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def _wandb_destination(config: Config, run: str | None) -> tuple[object, ...]:
    return "wandb", run and location(run).resolve(), config.logger.entity, config.logger.project


def _with_own_cache(config: Config, stated: Collection[str]) -> Config:
    """Drop a stored cache folder that is not known to be a cache. The tokens are the same in any other."""
    folder = config.data.cache_dir
    if not folder or "data.cache_dir" in stated or _has_consent("cache", folder):
        return config
    if any(Path(folder).glob("v1/*/*/sizes.json")):
        return config
    say(f"The stored data.cache_dir holds no token cache, so the default is used. To use {folder}, set it.")
    return replace(config, data=replace(config.data, cache_dir=None))


def _remember_consent(*subject: object) -> None:
    with suppress(OSError):  # then a later command has to state it again
        _consent_file(subject).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _consent_file(subject).touch()


def _has_consent(*subject: object) -> bool:
    with suppress(OSError):
        return _consent_file(subject).stat().st_uid == os.getuid()
    return False


def _consent_file(subject: tuple[object, ...]) -> Path:
    digest = hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()
    return user_cache() / f"consent-{os.getuid()}" / digest
