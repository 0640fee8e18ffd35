"""What the user has asked for on this machine, so that their own runs resume without being asked again.

A run directory may come from anyone, so the record is kept outside it: an empty file for each consent.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("MESHLAUNCH_CACHE") or "~/.cache/meshlaunch").expanduser()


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
