"""Where Hydra finds YAML: the user's file and --config-dir first, then our conf/, models/ and recipes/."""

import copy
import io
import json
import re
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.common.errors import UsageError
from launcher.config import stored
from launcher.config.hydra import compat
from launcher.config.hydra.interpolation import escaped, plain, with_env_references
from launcher.config.hydra.limits import check_yaml
from launcher.config.hydra.overrides import YAML_SUFFIXES
from launcher.config.parse import default_of
from launcher.config.schema import Config
from launcher.config.train import EXCLUSIVE_KEYS
from launcher.storage.upgrade import without_removed_keys

# Our two primary configs go by names of their own, so that a user's config.yaml is never taken for one.
NEW_RUN, OVERLAY = "_new_run_", "_overlay_"
_PRIMARY_FILES = {NEW_RUN: "config", OVERLAY: "overlay"}
_GROUP_FOLDERS = {"model": "models", "recipe": "recipes"}
_FORBIDDEN_SPACES = {"\t": "a tab", "\xa0": "a no-break space"}

_PACKAGE = Path(__file__).resolve().parents[2]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # wheel, or checkout

# The groups in the defaults list of our primary configs, and those of them that are one section of a Config.
LISTED_GROUPS = {"model", "recipe", *(folder.name for folder in _CONF.iterdir() if folder.is_dir())}
SECTIONS = LISTED_GROUPS & {field.name for field in fields(Config)}


def config_loader(config_dir: str | Path | None, file: Path | None) -> ConfigLoader:
    version.setbase("1.3")
    setup_globals()
    JobRuntime().set("name", compat.APP_NAME)
    Plugins.instance().register(YamlFolder)
    Plugins.instance().register(YamlFile)
    users = []
    if file is not None:
        users.append(f"yamlfile://{file.absolute()}")
    if config_dir is not None:
        folder = Path(config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder.")
        users.append(f"yaml://{folder}")
    return compat.new_loader(f"yaml://{_CONF}", users)


def packaged_options(group: str) -> list[Path]:
    """Return the YAML files of the options that we ship for a group."""
    folder = _CONF / group
    if group in _GROUP_FOLDERS:
        folder = _CONF.parent / _GROUP_FOLDERS[group]
    return sorted(folder.glob("*.yaml"))


def packaged_file_stamps() -> frozenset[tuple[Path, int, int]]:
    """Return the path, modification time and size of each packaged file, which a clone's user may edit."""
    folders = [_CONF, *(_CONF.parent / name for name in _GROUP_FOLDERS.values())]
    stats = {file: file.stat() for folder in folders for file in folder.rglob("*.y*ml") if file.is_file()}
    return frozenset((file, stat.st_mtime_ns, stat.st_size) for file, stat in stats.items())


def default_options() -> dict[str, str | None]:
    """Return the option that a new run takes in each group."""
    entries = yaml.safe_load((_CONF / "config.yaml").read_text(encoding="utf-8"))["defaults"]
    return {group: option for entry in entries for group, option in entry.items()}


def with_file(primary: str) -> str:
    """Return the name of the primary config in which the user's file is laid over our `primary`."""
    return f"{primary} file"


class YamlFolder(ConfigSource):
    """A config source like Hydra's own, which also takes `.yml`, any letter case and any form of UTF."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        return bool(self._folders(config_path))

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None  # Hydra has asked is_config
        text = _decode(file)
        config = copy.deepcopy(_parse(file, text))
        # Hydra stops at the first comment, and would silently miss a header below it.
        directives = [line for line in text.splitlines() if line.replace(" ", "").startswith("#@package")]
        try:
            header = compat.read_header("\n".join(directives))
        except ValueError:
            raise UsageError(f"{file}: write the header as `# @package NAME`, alone on its line.") from None
        if config_path.startswith("recipe/"):
            if not config:
                raise UsageError(f"{file} is empty; a recipe sets keys or picks options.")
            header["package"] = header["package"] or "_global_"
        _reset_excluded_keys(config, header["package"] or config_path.rpartition("/")[0])
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def _folders(self, group: str) -> list[Path]:
        root, (first, _, rest) = Path(self.path), group.partition("/")
        folders = [root / group]
        if root == _CONF:  # our models/ and recipes/ lie beside conf/, and a user's inside the folder
            root = root.parent
        if first in _GROUP_FOLDERS:
            folders.append(root / _GROUP_FOLDERS[first] / rest)
        return [folder for folder in folders if folder.is_dir()]

    def _files(self, group: str) -> list[Path]:
        paths = (path for folder in self._folders(group) for path in sorted(folder.iterdir()))
        return [path for path in paths if path.suffix.lower() in YAML_SUFFIXES and path.is_file()]

    def _file(self, config_path: str) -> Path | None:
        if Path(self.path) == _CONF:
            config_path = _PRIMARY_FILES.get(config_path, config_path)
        group, _, name = config_path.rpartition("/")
        if name.lower().endswith(YAML_SUFFIXES):
            name = Path(name).stem
        alike = [file for file in self._files(group) if file.stem.lower() == name.lower()]
        return min(alike, key=lambda file: file.stem != name, default=None)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        if results_filter != ObjectType.GROUP:
            names |= {file.stem for file in self._files(config_path)}
        if results_filter != ObjectType.CONFIG:
            groups = {folder: group for group, folder in _GROUP_FOLDERS.items() if not config_path}
            inside = [path.name for folder in self._folders(config_path) for path in folder.iterdir()]
            found = [groups.get(name, name) for name in [*inside, *groups]]
            names |= {name for name in found if self._files(f"{config_path}/{name}".lstrip("/"))}
        return sorted(names)


class YamlFile(YamlFolder):
    """A config source for the file on the command line, and those beside it that its `defaults` name."""

    @staticmethod
    def scheme() -> str:
        return "yamlfile"

    def available(self) -> bool:
        return True

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        file, content = self._file(config_path), OmegaConf.to_container(result.config)
        assert file and isinstance(content, dict)
        if not content:
            raise UsageError(f"{file} is empty; a config sets keys or picks options.")
        if stored.is_run_config(file):
            content = with_env_references(escaped(stored.read_inherited(str(file.parent))))
        content = without_removed_keys(content)
        ours = [primary for primary in _PRIMARY_FILES if config_path == with_file(primary)]
        content["defaults"] = [*ours, *_take_defaults(file, content), "_self_"]
        result.config, result.header["package"] = OmegaConf.create(content), "_global_"
        return result

    def _folders(self, group: str) -> list[Path]:
        return [] if group else [Path(self.path).parent]

    def _file(self, config_path: str) -> Path | None:
        if config_path in map(with_file, _PRIMARY_FILES):
            return Path(self.path)
        return super()._file(config_path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


def _take_defaults(file: Path, content: dict[Any, Any]) -> list[Any]:
    """Remove the `defaults` and the group choices from `content`, and return them as Hydra needs them."""
    entries = content.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise UsageError(f"{file}: `defaults` is a list, with lines such as `- mesh: hsdp`.")
    for group in sorted(LISTED_GROUPS):
        if isinstance(content.get(group), str):
            entries.append({group: content.pop(group)})
    included, chosen = [], []
    for entry in entries:
        if isinstance(entry, dict) and len(entry) == 1:
            [(key, option)] = entry.items()
            group = str(key).removeprefix("override ").lstrip("/")
            if group in LISTED_GROUPS or group.startswith("hydra/"):
                chosen.append({f"override /{group}": option})
                continue
        if entry != "_self_":
            included.append(entry)
    return [*included, *chosen]


def _decode(file: Path) -> str:
    try:
        raw = file.read_bytes()
        return raw.decode(json.detect_encoding(raw))  # YAML tells the forms of UTF apart as JSON does
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{file}, line {line}: this is not UTF-8; save the file as UTF-8.") from None


@lru_cache(maxsize=256)
def _parse(file: Path, text: str) -> DictConfig:
    hidden = re.search(r"^[ -]*[\w./ ]+:\xa0", text, re.MULTILINE)
    if hidden:  # YAML would take the line for text
        number = text.count("\n", 0, hidden.end()) + 1
        raise UsageError(f"{file}, line {number}: YAML does not allow a no-break space here; use spaces.")
    try:
        check_yaml(file, text)
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        lines = text.splitlines()
        for suspect in (number, number - 1):  # the parser may stumble a line late
            for letter, name in _FORBIDDEN_SPACES.items():
                if letter in "".join(lines[suspect : suspect + 1]):
                    cause = f"YAML does not allow {name} here; use spaces"
                    raise UsageError(f"{file}, line {suspect + 1}: {cause}.") from None
        raise UsageError(f"{file}, line {number + 1}: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UsageError(f"{file} is not a YAML config: {str(error).splitlines()[0]}.") from None
    if not isinstance(config, DictConfig):
        raise UsageError(f"{file} holds a list; a config is lines of `key: value`.")
    return config


def _reset_excluded_keys(content: DictConfig, package: str) -> None:
    """Make a file that sets one of the `EXCLUSIVE_KEYS` reset its alternatives in the files beneath it."""
    stated = plain(content, resolve=False)
    for section, names in EXCLUSIVE_KEYS:
        prefix, keys = f"{section}.", stated.get(section)
        if package == section:
            prefix, keys = "", stated
        elif package not in ("", "_global_"):
            continue
        if isinstance(keys, dict) and any(keys.get(name) is not None for name in names):
            for name in names:
                if keys.get(name) is None:
                    OmegaConf.update(content, prefix + name, default_of(f"{section}.{name}"))
