"""Choosing the files that a run copies into its saved_inputs/ folder."""

import json
from pathlib import Path

from safetensors.torch import save

from launcher.config.schema import Config
from launcher.data.remote.models import tokenizer_source
from launcher.data.tokenize.hf_tokenizer import FILE_PATTERNS
from launcher.exporting.folder import side_files
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec
from launcher.storage.rundir import BUFFERS_FILE, TEMPLATE_FILE

_MODEL_FILES = (*FILE_PATTERNS, "config.*.json")


def read_inputs(config: Config, spec: ModelSpec) -> dict[str, dict[str, bytes]]:
    """Return the content of each local file that the checkpoints need beside them, by input and name."""
    data, inputs = config.data, {}
    if config.checkpointing.mode == "none":
        return {}
    if not spec.lora_base and (files := _model_files(config)):
        inputs["model"] = files | {BUFFERS_FILE: save(spec.published_buffers)}
    if files := _read(data.tokenizer, FILE_PATTERNS):
        inputs["tokenizer"] = files
    if data.chat_template and Path(data.chat_template).is_file():
        inputs["template"] = {TEMPLATE_FILE: Path(data.chat_template).read_bytes()}
    return inputs


def _model_files(config: Config) -> dict[str, bytes]:
    """Return the small files of a local `model.path`. Those of an adapter and its base make one folder."""
    model = config.model
    if not (model.path and Path(model.path).is_dir()):
        return {}
    source = ModelFolder(model)
    patterns = (*_MODEL_FILES, "*.py") if model.trust_remote_code else _MODEL_FILES
    kept = side_files(source) if source.repository.is_local else {}
    files = {name: file.read_bytes() for name, file in kept.items()}
    files |= _read(str(source.folder), patterns)
    if source.adapter:
        if tokenizer_source(model)[0] != source.name:  # the two tokenizers must not mix
            of_base = _read(str(source.folder), FILE_PATTERNS).keys() - {"generation_config.json"}
            kept_of_base = {name: files[name] for name in files.keys() - of_base}
            files = _read(model.path, FILE_PATTERNS) | kept_of_base
        files["config.json"] = json.dumps(source.config_json).encode()
    return files


def _read(folder: str | None, patterns: tuple[str, ...]) -> dict[str, bytes]:
    if not (folder and Path(folder).is_dir()):
        return {}
    files = {file for pattern in patterns for file in Path(folder).glob(pattern) if file.is_file()}
    return {file.name: file.read_bytes() for file in sorted(files)}
