"""saved_inputs/: a run's copies of the small files that its model is read with, in case those are deleted.

Only local files are copied, since a hub repository is pinned to a commit and can be fetched again.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.storage.consent import user_cache
from launcher.storage.files import Location, write_atomically
from launcher.storage.remote import RemotePath
from launcher.storage.rundir import RunDirectory

# A model's folder that has this file has no weights. The file holds the buffers that came with them.
BUFFERS_FILE = "meshlaunch_buffers.safetensors"
TEMPLATE_FILE = "chat_template.jinja"
# The key that names each input, by the name of its copy's folder.
KEYS = {"model": ("model", "path"), "tokenizer": ("data", "tokenizer"), "template": ("data", "chat_template")}


def keep_inputs(run: RunDirectory, inputs: Mapping[str, Mapping[str, bytes]], *, afresh: bool) -> None:
    """Write the files of each input. Those that are there already stay, unless the run begins `afresh`."""
    for kind in KEYS:
        folder, files = run.inputs_dir / kind, inputs.get(kind, {})
        present = {file.name for file in folder.iterdir()} if folder.exists() else set()
        if afresh:
            for name in present - files.keys():
                (folder / name).unlink()
        for name, content in files.items():
            if afresh or name not in present:
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / name, content)


def use_kept_inputs(config: dict[str, Any], run: RunDirectory) -> None:
    """In a stored config, replace each path that no longer exists by the run's copy of it."""
    for kind, (section, name) in KEYS.items():
        path = config.get(section, {}).get(name)
        is_gone = isinstance(path, str) and Path(path).is_absolute() and not os.path.exists(path)  # noqa: PTH110
        if is_gone and (run.inputs_dir / kind).exists():
            folder = _on_this_machine(run.inputs_dir / kind)
            config[section][name] = str(folder / TEMPLATE_FILE if kind == "template" else folder)


def _on_this_machine(folder: Location) -> Path:
    if not isinstance(folder, RemotePath):
        return folder.absolute()
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir(), key=str)}
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:32]
    copy = user_cache().absolute() / "inputs" / digest
    copy.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(copy / name, content)
    return copy
