"""Choosing the files that a run copies into its saved_inputs/ folder."""

from pathlib import Path

from safetensors.torch import save

from launcher.config.schema import Config
from launcher.data.encode.tokenizer_folder import FILE_PATTERNS
from launcher.modeling.spec import ModelSpec
from launcher.storage.inputs import BUFFERS_FILE, TEMPLATE_FILE

_MODEL_FILES = (*FILE_PATTERNS, "*processor*config.json")


def read_inputs(config: Config, spec: ModelSpec) -> dict[str, dict[str, bytes]]:
    """Return the content of each local file that the checkpoints need beside them, by input and name."""
    model, data, inputs = config.model, config.data, {}
    if config.checkpointing.mode == "none":
        return {}
    patterns = (*_MODEL_FILES, "*.py") if model.trust_remote_code else _MODEL_FILES
    if not spec.lora_base and (files := _read(model.path, patterns)):
        inputs["model"] = files | {BUFFERS_FILE: save(spec.published_buffers)}
    if files := _read(data.tokenizer, FILE_PATTERNS):
        inputs["tokenizer"] = files
    if data.chat_template and Path(data.chat_template).is_file():
        inputs["template"] = {TEMPLATE_FILE: Path(data.chat_template).read_bytes()}
    return inputs


def _read(folder: str | None, patterns: tuple[str, ...]) -> dict[str, bytes]:
    if not (folder and Path(folder).is_dir()):
        return {}
    files = {file for pattern in patterns for file in Path(folder).glob(pattern) if file.is_file()}
    return {file.name: file.read_bytes() for file in sorted(files)}
