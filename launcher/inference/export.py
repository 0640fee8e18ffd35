"""A run as a Hugging Face folder, written in one process and one shard at a time."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from launcher.checkpoint.buffers import load_buffers
from launcher.checkpoint.changes import check_same_model, check_same_source
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.config.schema import Config
from launcher.data.encode.tokenizer import Tokenizer, open_tokenizer, tokenizer_name
from launcher.errors import RunError, UsageError
from launcher.modeling.catalog import build_spec
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import ModelSpec, Publication, stored_buffers
from launcher.parallel.precision import DTYPES

SHARD_BYTES = (2**25, 2**31)  # a shard holds an eighth of the model, within these bounds
_METADATA = {"format": "pt"}


def export_run(config: Config, folder: str | Path, *, dtype: str = "fp32", adapter: bool = False) -> Path:
    """Write the run or checkpoint at `config.resume`. LoRA is merged unless `adapter` is asked for."""
    folder = Path(folder).expanduser().resolve()
    if dtype not in DTYPES:
        raise UsageError(f"An export cannot be in {dtype}; use {', '.join(DTYPES)}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and an export overwrites nothing; name a new folder.")
    if adapter and not (config.lora.rank and config.model.path and config.model.pretrained):
        raise UsageError("Only LoRA on a pretrained model.path makes an adapter; export the whole model.")
    checkpoint = find_checkpoint(config.resume)
    check_same_model(checkpoint, config)
    # What train.freeze names is in the checkpoint, like what trained.
    spec = build_spec(replace(config, train=replace(config.train, freeze=[])), checkpoint.vocab_size)
    check_same_source(checkpoint, spec.identity)
    tokenizer = _tokenizer(config, checkpoint)

    weights = _Weights(spec, checkpoint, config, DTYPES[dtype])
    with _appearing_whole(folder) as aside:
        if tokenizer:
            tokenizer.save_pretrained(aside)
        if adapter:
            _write_adapter(aside, weights, config)
        else:
            _write_shards(aside, weights)
            if spec.publication:
                _write_configs(aside, spec.publication, config, tokenizer, DTYPES[dtype])
    return folder


class _Weights:
    """Whole tensors, one at a time, by their names in the network."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, config: Config, dtype: torch.dtype) -> None:
        self.spec, self.network, self.lora, self.dtype = spec, spec.network, config.lora, dtype
        self.publication = spec.publication or Publication({})
        self.reader = Reader(checkpoint.path)
        load_buffers(stored_buffers(self.network), self.reader)

    def read(self, name: str) -> Tensor:
        parameter = self.network.get_parameter(name)
        if not parameter.requires_grad:
            return self.spec.weights(name, tuple(slice(0, size) for size in parameter.shape))
        tensor = torch.empty(parameter.shape)
        self.reader.load({"model": {name: tensor}})
        return tensor

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        narrow = tensor.to(self.dtype)
        if self.dtype == torch.float16 and narrow.isinf().any():
            raise UsageError(f"{name} has values beyond the range of fp16; export in bf16 or fp32.")
        return narrow

    def published(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._merged():
            for key, part in self.publication.tensors(self.publication.name(name), tensor).items():
                yield key, part.contiguous() if part.shape == tensor.shape else part.contiguous().clone()

    def _merged(self) -> Iterator[tuple[str, Tensor]]:
        if self.lora.rank:
            from launcher.modeling.lora import merged

            tensors = merged(self.network, self.read, self.lora)
        else:
            tensors = ((name, self.read(name)) for name, _ in self.network.named_parameters())
        yield from ((name, self.cast(name, tensor)) for name, tensor in tensors)
        yield from ((name, buffer.clone()) for name, buffer in stored_buffers(self.network).items())


def _write_shards(folder: Path, weights: _Weights) -> None:
    total = sum(parameter.numel() for parameter in weights.network.parameters()) * weights.dtype.itemsize
    limit = min(max(total // 8, SHARD_BYTES[0]), SHARD_BYTES[1])
    written: list[dict[str, int]] = []  # the bytes of each tensor of each shard
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.shard", _METADATA)
        written.append({key: tensor.nbytes for key, tensor in shard.items()})
        shard.clear()

    for key, tensor in weights.published():
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > limit:
            flush()
        shard[key] = tensor
    flush()

    places: dict[str, str] = {}
    for number, keys in enumerate(written):  # only now is their count known
        name = f"model-{number + 1:05d}-of-{len(written):05d}.safetensors"
        (folder / f"{number}.shard").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    size = sum(sum(sizes.values()) for sizes in written)
    _write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places}
    )


def _write_adapter(folder: Path, weights: _Weights, config: Config) -> None:
    from launcher.modeling.lora import adapter_of

    settings, names = adapter_of(weights.network, config, weights.publication.name)
    tensors = {key: weights.cast(name, weights.read(name)) for name, key in names.items()}
    save_file(tensors, folder / "adapter_model.safetensors", _METADATA)
    settings.save_pretrained(str(folder))


def _write_configs(
    folder: Path, publication: Publication, config: Config, tokenizer: Tokenizer | None, dtype: torch.dtype
) -> None:
    settings = {**publication.config, "dtype": str(dtype).removeprefix("torch.")}
    generation: dict[str, Any] = {}
    source = ModelFolder(config.model) if config.model.path else None
    if source and not config.data.tokenizer:  # then its token ids still hold
        generation = {key: settings[key] for key in ("bos_token_id", "eos_token_id") if key in settings}
        if file := source.file("generation_config.json"):
            generation |= json.loads(file.read_bytes())
        generation.pop("_from_model_config", None)  # or transformers would derive it anew from config.json
    elif tokenizer:
        generation = {"bos_token_id": next(iter(tokenizer.bos_ids), None), "eos_token_id": tokenizer.eos_id}
        settings |= generation
    if tokenizer:
        stated = generation.get("eos_token_id")
        stops = {*tokenizer.stop_ids, *(stated if isinstance(stated, list) else [stated])} - {None}
        generation["eos_token_id"] = sorted(stops) or None
    if source and config.model.trust_remote_code:
        for file in source.folder.glob("*.py"):
            shutil.copyfile(file, folder / file.name)
    _write_json(folder / "config.json", settings)
    _write_json(folder / "generation_config.json", generation)


def _tokenizer(config: Config, checkpoint: Checkpoint) -> Tokenizer | None:
    """A run on `input_ids` has none, unless it is given one or its model comes with one."""
    used, model = checkpoint.data["tokenizer"], config.model
    if not (used or config.data.tokenizer or (model.path and ModelFolder(model).file("tokenizer.json"))):
        return None
    tokenizer = open_tokenizer(config)
    if used and used["identity"] != tokenizer.identity:
        raise UsageError(
            f"{tokenizer_name(config)} is not the tokenizer that the run had from {used['name']}; "
            "set data.tokenizer to a copy of that one."
        )
    return tokenizer


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    aside = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        aside.mkdir(parents=True)
        yield aside
        for file in aside.glob("*.safetensors"):  # safetensors leaves its files to their owner alone
            file.chmod(aside.stat().st_mode & 0o666)
        aside.rename(folder)  # fails if something was put there meanwhile
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Could not write {folder}: {error}. Free some space, or name another folder."
        ) from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
