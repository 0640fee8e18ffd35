"""`train.init_from`: starting a new stage of training from another run's checkpoint.

The stage gets the model that an export of the checkpoint would be. So the source's LoRA adapters are merged
as its weights are read, unless the new stage continues them.
"""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from launcher.checkpoint.changes import check_same_shape, check_same_source
from launcher.checkpoint.components import Buffers, load_buffers
from launcher.checkpoint.state import Checkpoint
from launcher.checkpoint.tensors import Reader
from launcher.checkpoint.weights import load_parameters, read_saved
from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.mesh import MeshConfig
from launcher.config.model import LoraConfig, MoeConfig
from launcher.config.parse import parse_section
from launcher.config.schema import Config, PrecisionConfig
from launcher.config.step import OptimConfig
from launcher.config.stored import as_stage_of, continues_adapters
from launcher.modeling.build import build_spec
from launcher.modeling.init import Grown, grown_dim
from launcher.modeling.lora.updates import ADAPTER_ENDINGS, TOKEN_UPDATE, base_name
from launcher.modeling.moe import trained_balance
from launcher.modeling.quantized import Quantized
from launcher.modeling.spec import ModelSpec, Region, Weights, canonical_names, fill, stored_buffers
from launcher.parallel.mesh import Mesh
from launcher.train.vocabulary import check_same_vocabulary


def begin_stage(config: Config, source: Checkpoint) -> Config:
    """Return the config of a new stage, completed from its source. Refuses what contradicts the weights."""
    config = as_stage_of(config, source.config)
    check_same_shape(source, config)
    check_same_vocabulary(config, source)
    model = SourceModel(config, source)
    if continues_adapters(config, source.config):
        return config
    if model.lora.rank and model.ends_tie():
        if config.model.kind == "custom":
            raise UsageError(
                f"{source.path} trained its tied embedding and head apart, and your model ties them. "
                "Continue with its lora keys."
            )
        config = replace(config, model=replace(config.model, untie_head=True))
    is_from_scratch = not (config.model.path and config.model.pretrained)
    may_have_experts = config.model.experts or config.model.kind == "hf"
    if config.moe == MoeConfig() and is_from_scratch and may_have_experts and (moe := model.spec.moe):
        config = replace(config, moe=MoeConfig(trained_balance(moe, config)[0]))
    return config


def check_has_data(config: Config, source: Checkpoint) -> None:
    """Refuse to fall back on the demo's data when the source run was trained on a Dataset from Python."""
    was_given = source.config["data"]["source"] == "stdlib" and source.data["sources"][0]["keys"]["path"]
    if was_given and config.data.source == "stdlib":
        raise UsageError(
            f"{source.path} was trained on a Dataset from Python, which a new run cannot take over. "
            "Pass one to Trainer, or name data with data=files data.path=FILE."
        )


def describe_stage(config: Config, source: Checkpoint) -> list[str]:
    lines = [f"Starting from the model of {source.path}"]
    if continues_adapters(config, source.config):
        lines.append("  Its LoRA adapters continue to train.")
    elif rank := source.config["lora"]["rank"]:
        lines.append(f"  Its LoRA adapters, of rank {rank}, are merged into the weights.")
    return lines


def load_stage(
    parameters: dict[str, nn.Parameter],
    spec: ModelSpec,
    config: Config,
    source: Checkpoint,
    buffers: Buffers | None = None,
    mesh: Mesh | None = None,
) -> None:
    """Give a new stage its initial weights. `buffers` default to the network's. Collective over `mesh`."""
    model = SourceModel(config, source)
    has_same_head = config.model.untie_head == source.config["model"].get("untie_head")
    is_converted = config.lora.rank or model.lora.rank or not has_same_head
    if continues_adapters(config, source.config) or not is_converted:
        updates = {name: p for name, p in parameters.items() if name.endswith(TOKEN_UPDATE)}
        others = {name: p for name, p in parameters.items() if name not in updates}
        load_parameters(others, spec, source, buffers, mesh)
        fill(updates, model.token_update)
        return
    check_same_source(source, model.spec.identity)
    weights = model.weights_for(spec)
    for name, parameter in parameters.items():
        with progress.working():
            fill({name: parameter}, weights)
    load_buffers(stored_buffers(spec.network) if buffers is None else buffers, model.reader)


class SourceModel:
    """The model of the checkpoint that a stage starts from, read a region at a time."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        """`config` is the new stage's, which says where the model's files are now."""
        self.config, self.checkpoint = config, checkpoint
        self.lora = parse_section(LoraConfig, checkpoint.config["lora"], "lora.")

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.checkpoint.path)

    @cached_property
    def spec(self) -> ModelSpec:
        config, stored = self.config, self.checkpoint.config
        config = replace(
            config,
            seed=stored["seed"],
            model=replace(config.model, untie_head=stored["model"].get("untie_head")),
            lora=self.lora,
            train=replace(config.train, freeze=[]),
            moe=MoeConfig(),
            optim=OptimConfig(),
            mesh=MeshConfig(),
            precision=PrecisionConfig(),
        )
        return build_spec(config, self.checkpoint.vocab_size)

    def ends_tie(self) -> bool:
        """Return True if merging the adapters makes a head differ from the embedding that it was tied to."""
        from launcher.exporting.lora import is_tied_when_merged

        return self.spec.is_tied and not is_tied_when_merged(self.spec)

    def weights_for(self, spec: ModelSpec) -> Weights:
        """Return the initial weights of `spec`: the merged ones of the source, and any new adapters."""
        names = {base_name(name): name for name in canonical_names(self.spec.network)}
        shapes = {name: tuple(parameter.shape) for name, parameter in spec.network.named_parameters()}
        shapes |= {
            name: form.shape for name, form in spec.quantized.items()
        }  # the network may hold them packed

        def weights(name: str, region: Region) -> Tensor:
            if name.endswith(ADAPTER_ENDINGS):
                return spec.weights(name, region)
            stored = names.get(base_name(name))
            shape = stored and tuple(self.spec.network.get_parameter(stored).shape)
            if stored and shape == shapes[name]:
                return self._merged(stored, region)
            size = self.checkpoint.vocab_size
            if stored and shape and (dim := grown_dim(shape, shapes[name], size)) is not None:
                return Grown(partial(self._merged, stored), shapes[name], dim, size).read(region)
            raise UsageError(f"{self.checkpoint.path} has no {name} of the shape {shapes[name]}.")

        return Quantized(weights, spec.quantized)

    def token_update(self, name: str, region: Region) -> Tensor:
        """Return the trained update of the source's tokens, followed by zeros for those of the new stage."""
        update = torch.zeros(region[0].stop, region[1].stop)
        if f"model.{name}" in self.reader.tensors:
            trained = self._read_full(name)[: len(update), : update.shape[1]]
            update[: len(trained)] = trained
        return update[region]

    def _merged(self, name: str, region: Region) -> Tensor:
        base = self._read(name, region)
        if not self.lora.rank:
            return base
        from launcher.exporting.lora import lora_update

        update = lora_update(self.spec.network, name, self._read_full, self.lora)
        return base if update is None else base + update[region]

    def _read_full(self, name: str) -> Tensor:
        return self._read(name, tuple(slice(0, size) for size in self.spec.network.get_parameter(name).shape))

    def _read(self, name: str, region: Region) -> Tensor:
        name = self._first_names[name]
        if name in self.spec.lora_base:
            return self.spec.weights(name, region)
        return read_saved(self.spec, self.reader, name, region)

    @cached_property
    def _first_names(self) -> dict[str, str]:
        return canonical_names(self.spec.network)
