"""Writing a run as a Hugging Face folder, in one process and one shard at a time."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from launcher.checkpoint.best import best_folder
from launcher.checkpoint.changes import check_same_model, check_same_source
from launcher.checkpoint.components import load_buffers
from launcher.checkpoint.resume import find_checkpoint
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.checkpoint.weights import read_saved
from launcher.common.errors import UsageError
from launcher.common.messages import counted, say
from launcher.config.schema import Config
from launcher.exporting.card import write_card
from launcher.exporting.configs import adapt_to_engines, untied, write_config, write_generation_config
from launcher.exporting.folder import (
    atomic_folder,
    check_free,
    copy_side_files,
    place_shard,
    rename_shard,
    write_json,
)
from launcher.exporting.tokenizer_files import (
    is_qwen2_tokenizer,
    tokenizer_of_run,
    warn_if_read_differently,
    write_tokenizer,
)
from launcher.modeling.build import build_spec
from launcher.modeling.llama.spec import qwen2_as_llama
from launcher.modeling.lora.adapter import BASE_QUANTIZATION
from launcher.modeling.pretrained import Leftovers, without_prediction_layers
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import HFExportSpec, ModelSpec, full_region, stored_buffers
from launcher.parallel.precision import DTYPES
from launcher.storage.files import Location, location
from launcher.storage.rundir import locate, read_stored_config

SHARD_BYTES = (2**25, 2**31)  # a shard holds an eighth of the model, within these bounds
_METADATA = {"format": "pt"}


def export_run(
    config: Config,
    folder: str | Location,
    *,
    dtype: str = "fp32",
    adapter: bool = False,
    best: bool = False,
    average: int = 1,
) -> Location:
    """Export the run or checkpoint at `config.resume`. LoRA is merged, unless `adapter` is set."""
    folder = location(folder).resolve()
    if dtype not in DTYPES:
        raise UsageError(f"An export cannot be in {dtype}; use {', '.join(DTYPES)}.")
    check_free(folder)
    if adapter and not (config.lora.rank and config.model.path and config.model.pretrained):
        raise UsageError("Only LoRA on a pretrained model.path makes an adapter; export the whole model.")
    if average < 1:
        raise UsageError(f"--average {average} is not valid; it takes 1 or more.")
    if average > 1 and (best or adapter):
        raise UsageError(
            "--average is of the last checkpoints' whole weights; leave out --best and --adapter."
        )
    checkpoints = _last_checkpoints(best_folder(config.resume) if best else config.resume, average)
    checkpoint = checkpoints[0]
    check_same_model(checkpoint, config)
    say(_describe_step(checkpoint))
    # What train.freeze names is in the checkpoint, like what trained.
    spec = build_spec(replace(config, train=replace(config.train, freeze=[])), checkpoint.vocab_size)
    check_same_source(checkpoint, spec.identity)
    tokenizer = tokenizer_of_run(config, checkpoint)

    with atomic_folder(folder) as local:  # first the small files, which may need the network
        write_tokenizer(local, tokenizer, config)
        if spec.hf_export:
            write_generation_config(local, spec.hf_export.config, config, tokenizer, is_chat=checkpoint.chat)
        if config.model.path and config.model.pretrained:
            copy_side_files(local, config)
        write_card(
            local, checkpoint, is_adapter=adapter, average=average, is_loadable=spec.hf_export is not None
        )
        if adapter:
            _write_adapter(local, _Weights(spec, checkpoints, config, DTYPES[dtype]), config)
            return folder
        if spec.hf_export:
            hf_export = _adapted_export(spec, config, local, tokenizer is not None)
            settings = _with_true_prediction_layers(hf_export.config, config)
            write_config(local, settings, config, tokenizer, DTYPES[dtype])
            spec = replace(spec, hf_export=hf_export)
        _write_shards(local, folder, _Weights(spec, checkpoints, config, DTYPES[dtype]))
        if spec.hf_export and tokenizer:
            warn_if_read_differently(local, spec.hf_export.config["model_type"])
    return folder


def _last_checkpoints(path: str | Location, count: int) -> list[Checkpoint]:
    """Return the checkpoint that `path` names and those before it, `count` in all, the latest first."""
    newest = find_checkpoint(path)
    run, _ = locate(newest.path)
    earlier = [folder for step, folder in run.checkpoints().items() if step < newest.progress.step]
    if len(earlier) + 1 < count:
        raise UsageError(
            f"--average {count} needs as many checkpoints, and {run.path} has "
            f"{counted(len(earlier) + 1, 'checkpoint')} up to step {newest.progress.step}; "
            "average fewer, or train with a larger checkpointing.keep."
        )
    chosen = [newest, *map(find_checkpoint, earlier[::-1][: count - 1])]
    if count > 1:  # they may lie far apart, since a run keeps its best and those before a phase
        say(f"Averaging the steps {', '.join(str(each.progress.step) for each in reversed(chosen))}.")
    return chosen


def _describe_step(checkpoint: Checkpoint) -> str:
    run, step = locate(checkpoint.path)[0], checkpoint.progress.step
    result = run.read_result()
    if result and result.status == "completed":
        return f"Exporting step {step} of {run.path}, which completed at step {result.step}."
    steps = read_stored_config(run.path if run.config_file.exists() else checkpoint.path)["train"]["steps"]
    state = "" if step == steps else ", which has not finished"
    return f"Exporting step {step} of {steps} from {run.path}{state}."


def _with_true_prediction_layers(settings: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the config without the source's layers for multi-token prediction, if the export lacks them."""
    without, model = without_prediction_layers(settings), config.model
    if without == settings or not model.pretrained:
        return without
    source = ModelFolder(model)
    if source.has_weights() and not Leftovers(source).cuts_layers:
        return settings
    say("The export lacks the source's layers for multi-token prediction, and its config says so.")
    return without


def _adapted_export(spec: ModelSpec, config: Config, folder: Path, has_tokenizer: bool) -> HFExportSpec:
    """Return the spec's `hf_export`, adapted to merged LoRA, the tokenizer in `folder`, and the engines."""
    assert spec.hf_export
    hf_export = spec.hf_export
    if config.lora.rank:
        from launcher.exporting.lora import is_tied_when_merged

        if not is_tied_when_merged(spec):
            hf_export = replace(hf_export, config=untied(hf_export.config))
    if has_tokenizer and not is_qwen2_tokenizer(folder):
        hf_export = qwen2_as_llama(hf_export)
    return adapt_to_engines(hf_export, spec, config.model.rope_scaling)


class _Weights:
    """Reads a run's weights unsharded and one at a time, by their names in the network."""

    def __init__(
        self, spec: ModelSpec, checkpoints: list[Checkpoint], config: Config, dtype: torch.dtype
    ) -> None:
        """Open the checkpoints. The weights will be their mean, and the buffers those of the first."""
        self.spec, self.network, self.lora, self.dtype = spec, spec.network, config.lora, dtype
        self.hf_export = spec.hf_export or HFExportSpec({})
        self.readers = [Reader(checkpoint.path) for checkpoint in checkpoints]
        load_buffers(stored_buffers(self.network), self.readers[0])

    def read(self, name: str, reader: Reader | None = None) -> Tensor:
        parameter = self.network.get_parameter(name)
        if not (parameter.requires_grad or name in self.spec.saved_base):
            return self.spec.weights(name, full_region(parameter.shape))
        return read_saved(self.spec, reader or self.readers[0], name, full_region(parameter.shape))

    def cast(self, name: str, tensor: Tensor) -> Tensor:
        """Return the tensor in the export's dtype. `name` is the one that transformers knows it by."""
        kept = self.hf_export.kept_in_fp32.get(self.dtype, ())
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in kept):
            return tensor.float()
        narrow = tensor.to(self.dtype)
        if self.dtype == torch.float16 and (narrow.isinf() & tensor.isfinite()).any():
            raise UsageError(f"{name} has values beyond the range of fp16; export in bf16 or fp32.")
        return narrow

    def published(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor of the export's files, with its key."""
        for name, tensor in self._merged():
            for key, part in self.hf_export.tensors(self.hf_export.name(name), tensor).items():
                yield key, part.contiguous() if part.shape == tensor.shape else part.contiguous().clone()
        for key, tensor in self.hf_export.passed_on():
            if tensor.is_floating_point():
                tensor = self.cast(key, tensor)
            yield key, tensor

    def _merged(self) -> Iterator[tuple[str, Tensor]]:
        newest, *earlier = map(self._parameters, self.readers)
        for name, tensor in newest:
            if earlier:
                tensor = sum((next(other)[1] for other in earlier), tensor) / len(self.readers)
            yield name, self.cast(self.hf_export.name(name), tensor)
        yield from ((name, buffer.clone()) for name, buffer in stored_buffers(self.network).items())

    def _parameters(self, reader: Reader) -> Iterator[tuple[str, Tensor]]:
        read = partial(self.read, reader=reader)
        if self.lora.rank:
            from launcher.exporting.lora import merged

            return merged(self.network, read, self.lora)
        return ((name, read(name)) for name, _ in self.network.named_parameters())


def _write_shards(folder: Path, destination: Location, weights: _Weights) -> None:
    """Write the weights as safetensors shards, with their index."""
    total = sum(parameter.numel() for parameter in weights.network.parameters()) * weights.dtype.itemsize
    limit = min(max(total // 8, SHARD_BYTES[0]), SHARD_BYTES[1])
    written: list[dict[str, int]] = []  # the bytes of each tensor of each shard
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.shard", _METADATA)
        place_shard(folder / f"{len(written)}.shard", destination)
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
        rename_shard(folder / f"{number}.shard", name, destination)
        places |= dict.fromkeys(keys, name)
    size = sum(sum(sizes.values()) for sizes in written)
    write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places}
    )


def _write_adapter(folder: Path, weights: _Weights, config: Config) -> None:
    from launcher.exporting.lora import adapter_of, read_adapter

    settings, names = adapter_of(weights.spec, config)
    buffers, tensors = stored_buffers(weights.network), {}
    for key, name in names.items():
        if name in buffers:
            tensors[key] = buffers[name].clone()
        else:
            tensor = read_adapter(weights.network, name, weights.read, config.lora)
            tensors[key] = weights.cast(key, tensor).contiguous()
    base = {BASE_QUANTIZATION: config.lora.quantize} if config.lora.quantize else {}
    save_file(tensors, folder / "adapter_model.safetensors", _METADATA | base)
    settings.save_pretrained(str(folder))
