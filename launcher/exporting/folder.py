"""An export's folder: creating it atomically, its JSON files, and the side files copied from the source.

Side files are those that an export keeps as they are, such as the licence and the processor's config.
"""

import json
import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from launcher.common.errors import RunError, UsageError
from launcher.config.schema import Config
from launcher.data.remote.models import UNFINISHED, file_names
from launcher.data.remote.repository import Repository
from launcher.modeling.source import MODELOPT_FILE, ModelFolder
from launcher.storage.files import Location
from launcher.storage.remote import RemotePath

log = logging.getLogger(__name__)

_LAST = ("model.safetensors.index.json", "config.json", "adapter_config.json")  # loaders look for these
_DOCUMENTS = ("licen[cs]e*", "notice*", "copying*", "*.md", "*.txt", "*.rst", "*.pdf", "*.html", "*.cff")
_NOT_KEPT = (
    # What the export writes itself, from the run's model and tokenizer.
    *("config.json", "config.*.json", "generation_config.json", "*.index.json", "*.index.*.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    # What describes the source's weights, and would mislead a loader of the new ones.
    *("adapter_config.json", MODELOPT_FILE, "quant*config.json", "params.json", "*checksum*", "*sums*"),
    # What the source's own training left behind.
    *("trainer_state.json", "*_results.json", ".*"),
)
_OTHER_TOKENIZERS = ("tekken.json",)  # true only while the run leaves the tokenizer as it is
_USUAL = (
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "README.md", "USE_POLICY.md", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
)
_LARGEST = 2**25  # bytes; a larger JSON or text file is data


def check_free(folder: Location) -> None:
    """Refuse a destination that holds anything but an unfinished export."""
    with _explained(folder):
        if not folder.exists() or (folder / UNFINISHED).exists():
            return
        if not folder.is_dir() or any(folder.iterdir()):
            raise UsageError(f"{folder} already exists, and an export overwrites nothing; name a new folder.")


@contextmanager
def atomic_folder(folder: Location) -> Iterator[Path]:
    """Yield a local folder to write into, whose files appear at `folder` only if all goes well."""
    writing = _uploaded(folder) if isinstance(folder, RemotePath) else _renamed(folder)
    with _explained(folder), writing as local:
        yield local


def place_shard(file: Path, destination: Location) -> None:
    """Upload a shard at once if the destination is a URL, so that the local disk holds only one."""
    if isinstance(destination, RemotePath):
        (destination / file.name).upload(file)
        file.unlink()


def rename_shard(file: Path, name: str, destination: Location) -> None:
    if isinstance(destination, RemotePath):
        (destination / file.name).rename(destination / name)
    else:
        file.rename(file.with_name(name))


@contextmanager
def _renamed(folder: Path) -> Iterator[Path]:
    local = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        local.mkdir(parents=True)
        yield local
        for file in local.glob("*.safetensors"):  # safetensors leaves its files to their owner alone
            file.chmod(local.stat().st_mode & 0o666)
        local.rename(folder)  # fails if something was put there meanwhile
    finally:
        shutil.rmtree(local, ignore_errors=True)


@contextmanager
def _uploaded(folder: RemotePath) -> Iterator[Path]:
    """Yield a temporary folder, and then upload it. A marker file shows that the export is unfinished."""
    check_free(folder)
    folder.mkdir()
    (folder / UNFINISHED).write_bytes(b"")
    for leftover in folder.iterdir():
        if leftover.name != UNFINISHED:
            leftover.unlink()
    with tempfile.TemporaryDirectory(prefix="meshlaunch-") as scratch:
        yield Path(scratch)
        for file in sorted(Path(scratch).rglob("*"), key=lambda file: file.name in _LAST):
            if file.is_file():
                target = folder / file.relative_to(scratch).as_posix()
                target.parent.mkdir()
                target.upload(file)
    (folder / UNFINISHED).unlink()


@contextmanager
def _explained(folder: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        fix = "Free some space, or name another folder."
        if isinstance(folder, RemotePath):
            fix = "Check the bucket, the keys in the environment, and the space under TMPDIR."
        raise RunError(f"Could not write {folder}: {error}. {fix}") from None


def side_files(source: ModelFolder) -> dict[str, Path]:
    """Return the source's side files by name, downloaded if need be. An adapter adds those its base lacks."""
    of_adapter = _side_files_in(source.adapter.repository) if source.adapter else {}
    return of_adapter | _side_files_in(source.repository)


def copy_side_files(folder: Path, config: Config) -> None:
    """Copy the source's side files into an export whose tokenizer has been written."""
    data, model = config.data, config.model
    has_own_tokenizer = data.tokenizer not in (None, model.path) or data.special_tokens or model.added_tokens
    for name, file in side_files(ModelFolder(model)).items():
        if name in _OTHER_TOKENIZERS and (has_own_tokenizer or data.chat_template):
            continue
        # A processor's older template yields to the run's.
        if name == "chat_template.json" and (folder / "chat_template.jinja").exists():
            continue
        if not (folder / name).exists():
            shutil.copyfile(file, folder / name)


def _side_files_in(repository: Repository) -> dict[str, Path]:
    names = file_names(repository)
    if names is None:
        names = _guess_names(repository)
    files = {name: repository.file(name) for name in names if _is_side_file(name.lower())}
    return {name: file for name, file in files.items() if file and file.stat().st_size <= _LARGEST}


def _guess_names(repository: Repository) -> list[str]:
    """Return the cached files of a hub repository that cannot be listed, and the usual ones."""
    from huggingface_hub import is_offline_mode

    cached = [file.name for file in repository.folder.iterdir() if file.is_file()]
    if not is_offline_mode():
        return [*cached, *_USUAL]
    if not all(map(repository.is_known, _USUAL)):
        log.warning(
            "Of the licence and the other side files of %s, the export has only those that are cached. For "
            "all of them, unset HF_HUB_OFFLINE.",
            repository.name,
        )
    return cached


def _is_side_file(name: str) -> bool:
    is_wanted = "." not in name or any(fnmatch(name, glob) for glob in (*_DOCUMENTS, "*.json"))
    return is_wanted and not any(fnmatch(name, glob) for glob in _NOT_KEPT)


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
