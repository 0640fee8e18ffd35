"""The stored settings that reach outside a run, and so count only with the user's consent."""

import hashlib
import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from launcher.common.errors import UsageError
from launcher.common.messages import say
from launcher.config.keys import imports_code
from launcher.config.parse import flatten
from launcher.config.schema import Config
from launcher.storage.files import location, user_cache


def with_consent(config: Config, restated: Collection[str], run: str | None, *, training: bool) -> Config:
    """Check a config that inherits from the stored one of `run`. `restated` are the command's own keys."""
    if config.run.trust_code:
        return config
    for key, value in flatten(asdict(config)).items():
        if imports_code(key, value) and key not in restated:
            raise UsageError(
                f"The stored config has {key}={value}, which imports code from outside meshlaunch. "
                f"If you trust it, add run.trust_code=true; or set {key} yourself."
            )
    if training:
        _check_logger(config, restated, run)
    return _with_own_cache(config, restated)


def remember_destinations(config: Config) -> None:
    """Note where a run that has begun sends its metrics and keeps its tokens."""
    if config.logger.name == "wandb":
        remember_consent(*_logging(config, config.run.dir))
    if config.data.cache_dir:
        remember_consent("cache", config.data.cache_dir)


def _check_logger(config: Config, restated: Collection[str], run: str | None) -> None:
    logger = config.logger
    if logger.name != "wandb" or has_consent(*_logging(config, run)):
        return
    missing = [] if "logger.name" in restated else ["logger=wandb"]
    if logger.entity and "logger.entity" not in restated:
        missing.append(f"logger.entity={logger.entity}")
    if missing:
        raise UsageError(
            f"The stored config sends the run's settings and metrics to the wandb project {logger.project} "
            f"of {logger.entity or 'your account'}. To agree, add {' '.join(missing)}; or add logger=none."
        )


def _logging(config: Config, run: str | None) -> tuple[object, ...]:
    return "wandb", run and location(run).resolve(), config.logger.entity, config.logger.project


def _with_own_cache(config: Config, restated: Collection[str]) -> Config:
    """Drop a stored cache folder that is not known to be a cache. The tokens are the same in any other."""
    folder = config.data.cache_dir
    if not folder or "data.cache_dir" in restated or has_consent("cache", folder):
        return config
    if any(Path(folder).glob("v1/*/*/sizes.json")):
        return config
    say(f"The stored data.cache_dir holds no token cache, so the default is used. To use {folder}, set it.")
    return replace(config, data=replace(config.data, cache_dir=None))


def remember_consent(*subject: object) -> None:
    with suppress(OSError):  # then a later command has to state it again
        _record(subject).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _record(subject).touch()


def has_consent(*subject: object) -> bool:
    with suppress(OSError):
        return _record(subject).stat().st_uid == os.getuid()
    return False


def _record(subject: tuple[object, ...]) -> Path:
    digest = hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()
    return user_cache() / f"consent-{os.getuid()}" / digest
