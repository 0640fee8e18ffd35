"""The files of a model's folder that an export keeps as they are, such as its licence and its processor."""

import logging
import shutil
from fnmatch import fnmatch
from pathlib import Path

from launcher.config.schema import Config
from launcher.data.remote.models import file_names
from launcher.data.remote.repository import Repository
from launcher.modeling.source import MODELOPT_FILE, ModelFolder

log = logging.getLogger(__name__)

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


def side_files(source: ModelFolder) -> dict[str, Path]:
    """Return those files by name, downloaded if need be. An adapter adds those that its base lacks."""
    of_adapter = _side_files_in(source.adapter.repository) if source.adapter else {}
    return of_adapter | _side_files_in(source.repository)


def copy_side_files(folder: Path, config: Config) -> None:
    """Copy them into an export that has its tokenizer already."""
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
