"""Working on a copy of what the release stored, and comparing with what the release made of it."""

import json
import os
import shutil
import traceback
from pathlib import Path

import pytest

from tests.ranks import on_ranks

STORED = Path(__file__).parent / "stored"  # by release 8a287a3
STORED_D7C7CB6 = STORED.with_name("stored_d7c7cb6")


def expected(name, stored=STORED):
    return json.loads((stored / "expected" / f"{name}.json").read_text())


def copy_stored(tmp_path_factory, stored=STORED):
    return shutil.copytree(stored, tmp_path_factory.mktemp("released"), symlinks=True, dirs_exist_ok=True)


def inside(folder, function, *args, ranks=1):
    """What `function(*args)` returns on rank 0, run in `folder` and with the token cache there."""
    return on_ranks(ranks, _inside, folder, function, args, device="cpu")[0]


def _inside(world, folder, function, args):
    os.chdir(folder)
    os.environ["MESHLAUNCH_CACHE"] = str(folder / "cache")
    return function(*args)


def observe_each(function, names, *args):
    """A run that fails gives its traceback, so that it fails its own test alone."""
    seen = {}
    for name in names:
        try:
            seen[name] = function(name, *args)
        except Exception:
            seen[name] = traceback.format_exc()
    return seen


def differences(now, then, tolerance=1e-5, place=""):
    """Where `now` departs from the release's value. A dictionary may have gained keys."""
    if isinstance(now, dict) and isinstance(then, dict):
        pairs = {key: (now.get(key, "missing"), value) for key, value in then.items()}
    elif isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        pairs = dict(enumerate(zip(now, then, strict=True)))
    elif now == then or (isinstance(then, float) and now == pytest.approx(then, tolerance, tolerance)):
        return []
    else:
        return [f"{place} was {then!r} and is {now!r}"]
    return [line for key, pair in pairs.items() for line in differences(*pair, tolerance, f"{place}/{key}")]
