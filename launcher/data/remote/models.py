"""The folders that `model.path` leads to: a model's own, or a peft adapter's and that of its base.

Each may be local, on the hub, or at a URL.
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.common.errors import LauncherError, UsageError, first_line
from launcher.common.redaction import redact
from launcher.config.model import ModelConfig
from launcher.data.cache import Cache
from launcher.data.cache.store import Recipe, entry_lock
from launcher.data.remote.repository import Repository, commit_of, in_turn
from launcher.storage.remote import RemotePath, is_url
from launcher.storage.rundir import BUFFERS_FILE

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
UNFINISHED = ".unfinished-export"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Snapshots of the hub. Its cache does not remember a mirror's answer that a file is absent.
_WITHOUT_ADAPTER: set[Path] = set()


class UrlFolder(Repository):
    """A folder at a URL, with a copy in the cache. Its weights are downloaded only when they are needed."""

    def __init__(self, url: str, key: str) -> None:
        self.name, self.key, self.is_local, self.commit = url.rstrip("/"), key, True, None
        self.remote = RemotePath(self.name)
        self.entries = self._list()
        if not self.entries:
            raise UsageError(redact(f"There are no files at {url}; correct {key}."))
        if UNFINISHED in self.entries:
            raise UsageError(redact(f"The export at {url} has not finished; wait for it, or export again."))
        # Files that are replaced have other stamps, and so get a new copy.
        stamps = {
            name: [str(entry.get(fact)) for fact in ("size", "ETag", "etag", "mtime", "created")]
            for name, entry in sorted(self.entries.items())
        }
        empty = Recipe(lambda folder: None, title=redact(self.name))
        self.folder = Cache().entry("models", [self.name, stamps], empty).folder
        for name in self.entries:
            if not name.endswith(WEIGHT_SUFFIXES):
                self.file(name)

    def is_known(self, name: str) -> bool:
        return name not in self.entries or (self.folder / name).exists()

    def _list(self) -> dict[str, dict[str, Any]]:
        def find(files: Any) -> dict[str, dict[str, Any]]:
            root = files._strip_protocol(self.name)
            found = files.find(root, maxdepth=2, detail=True)
            return {path.removeprefix(f"{root}/"): entry for path, entry in found.items()}

        try:
            entries = self.remote.request(find)
        except OSError as error:
            raise UsageError(redact(f"Cannot list {self.name}: {first_line(error)}.")) from None
        return {
            name: entry
            for name, entry in entries.items()
            if Path(name).name not in ("", "..")
            and str(Path(name).parent) in (".", "additional_chat_templates")
        }

    def _download(self, name: str) -> None:
        target = self.folder / name
        aside = target.with_name(f".{target.name}.partial")

        def fetch(files: Any) -> None:
            with files.open(self.entries[name]["name"], "rb") as source, aside.open("wb") as copy:
                shutil.copyfileobj(source, copy, 2**23)

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with entry_lock(self.folder, redact(f"downloading {self.name}")):
                if not target.exists():  # by now, from another rank's turn
                    self.remote.request(fetch)
                    aside.rename(target)
        except OSError as error:
            raise UsageError(redact(f"Cannot fetch {name} of {self.name}: {first_line(error)}.")) from None


@dataclass(frozen=True)
class ModelFolders:
    """The folder of a model, and that of its adapter if it has one."""

    base: Repository  # has config.json and the weights
    base_revision: str | None  # as it was asked for, and not as it was pinned
    adapter: Repository | None = None  # may be the same folder


def open_model(model: ModelConfig) -> ModelFolders:
    """Open the folders that `model.path` leads to, as transformers would.

    An adapter's base is in the adapter's own local folder, or where its config says.
    """
    assert model.path
    own = _open(model, model.path, model.revision, "model.path", CONFIG, ADAPTER_CONFIG)
    has_config = (own.folder / CONFIG).exists()
    if (has_config and model.use_adapter is False) or not _has_adapter(own):
        if model.base and not (own.folder / BUFFERS_FILE).exists():
            raise UsageError(f"model.base is for an adapter, and {own.name} is none; set model.base=null.")
        return ModelFolders(own, model.revision)
    adapter = None if model.use_adapter is False else own
    if own.is_local and has_config and not model.base:
        return ModelFolders(own, model.revision, adapter)

    settings = json.loads((own.folder / ADAPTER_CONFIG).read_bytes())
    stated = settings.get("base_model_name_or_path")
    name = model.base or _beside(stated or "", own)
    revision = settings.get("revision") if name == stated else None
    fix = "Set model.base to the hub name or the folder of the model that it was trained on."
    if not name:
        raise UsageError(f"The adapter {own.name} does not name its base. {fix}")
    try:
        base = _open(model, name, revision, "model.base", CONFIG)
        if not (base.folder / CONFIG).exists():
            raise FileNotFoundError(f"it has no {CONFIG}")
    except LauncherError:
        raise
    except Exception as error:  # the hub's, its HTTP client's, or the disk's
        reason = first_line(error)[:200].rstrip(".")
        raise UsageError(f"Cannot open {name}, the base of the adapter {own.name}: {reason}. {fix}") from None
    return ModelFolders(base, revision, adapter)


def tokenizer_source(model: ModelConfig) -> tuple[str, str | None]:
    """Return the name and the revision of the model's tokenizer. An adapter without one has its base's."""
    assert model.path
    if _may_be_adapter(model):
        folders = open_model(model)
        if not (folders.adapter and any(map(folders.adapter.file, _VOCABULARIES))):
            return folders.base.name, folders.base_revision
    return model.path, model.revision


def base_beneath(model: ModelConfig) -> Repository | None:
    """Return the folder of the base model, if `model.path` is an adapter."""
    if not _may_be_adapter(model):
        return None
    folders = open_model(model)
    return folders.base if folders.adapter else None


def local_name(name: str, key: str) -> str:
    """Return the local folder that holds the small files of a URL. Any other name stays as it is."""
    return str(UrlFolder(name, key).folder) if is_url(name) else name


def file_names(repository: Repository) -> list[str] | None:
    """Return the names of the files at a folder's top, or None if the hub is offline or gives no list."""
    import huggingface_hub as hub

    name, commit = repository.name, repository.commit
    if isinstance(repository, UrlFolder):
        names = list(repository.entries)
    elif repository.is_local:
        names = [file.name for file in repository.folder.iterdir() if file.is_file()]
    else:
        try:
            names = [file.path for file in hub.get_cached_repo_tree(name, revision=commit)]
        except hub.errors.CachedRepoTreeNotFoundError:
            if hub.is_offline_mode():
                return None
            try:
                names = in_turn(name, lambda: hub.list_repo_files(name, revision=commit))
            except hub.errors.HfHubHTTPError:  # a mirror may serve only files
                return None
    return sorted(name for name in names if "/" not in name)


def _open(model: ModelConfig, name: str, revision: str | None, key: str, *first_files: str) -> Repository:
    if is_url(name):
        return UrlFolder(name, key)
    return Repository(name, key, *first_files, revision=commit_of(model.pins, name, revision) or revision)


def _has_adapter(repository: Repository) -> bool:
    from huggingface_hub import is_offline_mode

    if is_offline_mode() and not repository.is_known(ADAPTER_CONFIG):  # as transformers takes it
        return False
    if repository.folder in _WITHOUT_ADAPTER:
        return False
    found = repository.file(ADAPTER_CONFIG)
    if repository.commit and not found:
        _WITHOUT_ADAPTER.add(repository.folder)
    return found is not None


def _may_be_adapter(model: ModelConfig) -> bool:
    """Return True if `model.path` may be an adapter, without asking the hub.

    An adapter's config is in the hub's cache once the adapter has been opened.
    """
    assert model.path
    folder = Path(model.path).expanduser()
    if is_url(model.path) or folder.is_dir():
        return is_url(model.path) or (folder / ADAPTER_CONFIG).exists()
    from huggingface_hub import try_to_load_from_cache

    revision = commit_of(model.pins, model.path, model.revision) or model.revision
    try:
        return isinstance(try_to_load_from_cache(model.path, ADAPTER_CONFIG, revision=revision), str)
    except ValueError:  # not a hub name
        return False


def _beside(name: str, adapter: Repository) -> str:
    """Make a relative base folder absolute. It is looked for from here, and then beside the adapter."""
    if not name or is_url(name):
        return name
    for parent in (Path.cwd(), adapter.folder.parent):
        if (parent / name / CONFIG).exists():
            return os.path.abspath(parent / name)  # noqa: PTH100
    return name
