"""Continuing a peft adapter: the `lora` keys that it decides, and the initial weights that it gives."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from launcher.common.errors import UsageError
from launcher.config.model import LoraConfig
from launcher.modeling.adapter import Adapter, Update
from launcher.modeling.experts import FACTOR_A, FACTOR_B
from launcher.modeling.growth import Grown, grown_dim
from launcher.modeling.head import TOKEN_UPDATE
from launcher.modeling.lora_experts import choose_parameters
from launcher.modeling.lora_targets import choose_saved, choose_targets
from launcher.modeling.spec import ModelSpec, Region, Weights, canonical_names
from launcher.modeling.stored import whole_region

LINEAR_A, LINEAR_B = ".lora_A.default.weight", ".lora_B.default.weight"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A.default", ".lora_embedding_B.default"

_MERGE_IT = "add lora.save_base=true to merge it and train new adapters"


def keys_of_adapter(spec: ModelSpec, adapter: Adapter, config: LoraConfig) -> LoraConfig:
    """Return the `lora` keys with the adapter's values for those that are unset. Refuses a contradiction."""
    files, name = adapter.files, adapter.files.name
    _check_trainable(spec, adapter)
    rank, scale = files.rank_and_scale()
    if config.rank != rank and not config.rank_is_default:
        raise UsageError(
            f"lora.rank is {config.rank}, and the adapter in {name} has rank {rank}. Set lora.rank={rank} "
            f"to continue it, or {_MERGE_IT}."
        )
    config = replace(
        config,
        rank=rank,
        rank_is_default=None,
        alpha=config.alpha or scale * rank,
        dropout=files.settings.get("lora_dropout") if config.dropout is None else config.dropout,
        token_ids=(files.token_ids() or None) if config.token_ids is None else config.token_ids,
    )
    if not config.modules_to_save:
        config = _with_shortest(spec, config, "modules_to_save", adapter.saved_modules)
    if not config.targets:
        config = _with_shortest(spec, config, "targets", map(_target_name, adapter.updates))

    needed = {
        "modules_to_save": set(adapter.saved) - _saved_parameters(spec, config),
        "targets": set(map(_target_name, adapter.updates)) - _chosen(spec, config, "targets"),
        "token_ids": {f"token {token}" for token in set(files.token_ids()) - set(config.token_ids or ())},
    }
    for key, lacking in needed.items():
        if lacking:
            raise UsageError(
                f"lora.{key} leaves out {min(lacking)}, which the adapter in {name} has trained. Leave that "
                f"key unset to continue it, or {_MERGE_IT}."
            )
    return config


class AdapterStart:
    """The rank, the scale and the initial value of each part of an adapter that continues to train."""

    def __init__(self, spec: ModelSpec, adapter: Adapter, config: LoraConfig) -> None:
        """`spec` is the model without LoRA, and `config` has been through `keys_of_adapter`."""
        self.adapter, self.base, self.token_ids = adapter, spec.weights, config.token_ids or []
        self.first_names, self.vocab_size = canonical_names(spec.network), spec.added_rows.start
        self.ranks = {name: update.rank for name, update in adapter.updates.items()}
        # Another lora.alpha changes how fast the adapter learns. B is rescaled, so the model stays the same.
        has_own_alpha = abs(config.scale / adapter.files.rank_and_scale()[1] - 1) > 1e-9
        by_module = {name.rpartition(".")[0]: update.scale for name, update in adapter.updates.items()}
        self.scales = dict.fromkeys(by_module, config.scale) if has_own_alpha else by_module

    def weights(self, shapes: dict[str, torch.Size], fresh: Weights) -> Weights:
        """Return the initial weights of the model with LoRA. What the adapter lacks comes from `fresh`."""
        rows = {name.rpartition(".")[0] for name in shapes if name.endswith(f".{TOKEN_UPDATE}")}
        for name in self.adapter.tokens:
            if not {name.rpartition(".")[0], self.first_names[name].rpartition(".")[0]} & rows:
                raise UsageError(
                    f"The trainable_token_indices of the adapter in {self.adapter.files.name} cannot train "
                    f"on beside these lora keys; {_MERGE_IT}."
                )

        def read(name: str, region: Region) -> Tensor:
            value = self._trained(name)
            if value is not None:
                return self._grown(value.__getitem__, tuple(value.shape), tuple(shapes[name]), region)
            if saved := self.adapter.saved.get(name):
                return self._grown(saved.read, saved.shape, tuple(shapes[name]), region)
            return fresh(name, region)

        return read

    def _grown(
        self,
        read: Callable[[Region], Tensor],
        stored: tuple[int, ...],
        shape: tuple[int, ...],
        region: Region,
    ) -> Tensor:
        if stored == shape:
            return read(region)
        dim = grown_dim(stored, shape, self.vocab_size)
        if dim is None:
            raise self.adapter.files.refusal(f"has a tensor of {stored} where its base has one of {shape}")
        return Grown(read, shape, dim, self.vocab_size).read(region)

    def _trained(self, name: str) -> Tensor | None:
        if name.endswith(f".{TOKEN_UPDATE}"):
            return self._token_update(f"{name.rpartition('.')[0]}.weight")
        endings = ((LINEAR_A, LINEAR_B, ".weight"), (EMBEDDING_A, EMBEDDING_B, ".weight"))
        for of_a, of_b, own in (*endings, (FACTOR_A, FACTOR_B, "")):
            if name.endswith((of_a, of_b)):
                parameter = name.removesuffix(of_a).removesuffix(of_b) + own
                if update := self.adapter.updates.get(parameter):
                    return self._factors(parameter, update)[name.endswith(of_b)]
        return None

    def _factors(self, parameter: str, update: Update) -> tuple[Tensor, Tensor]:
        a, b = update.factors()
        return a, b * (update.scale / self.scales[parameter.rpartition(".")[0]])

    def _token_update(self, table: str) -> Tensor | None:
        """peft stores the tokens' rows, and a run holds their difference from the base's."""
        if not (tokens := self.adapter.tokens.get(table)):
            return None
        update = torch.zeros(len(self.token_ids), tokens.rows.shape[1])
        for token, row in zip(tokens.ids, tokens.rows.read(()), strict=True):
            region = whole_region(self.adapter.shapes[table], (slice(token, token + 1),))
            update[self.token_ids.index(token)] = row - self.base(self.first_names[table], region)[0]
        return update


def _check_trainable(spec: ModelSpec, adapter: Adapter) -> None:
    """Refuse the options that can be merged, but that a run would not train as peft does."""
    settings = adapter.files.settings
    in_effect = {
        "use_dora": settings.get("use_dora"),
        "bias": settings.get("bias", "none") != "none" and any("bias" in name for name in adapter.replaced),
        "ensure_weight_tying": settings.get("ensure_weight_tying")
        and spec.is_tied
        and adapter.files.changes_an_end(),
    }
    for option, applies in in_effect.items():
        if applies:
            raise UsageError(
                f"The adapter in {adapter.files.name} has {option}={settings[option]}, with which it cannot "
                f"continue to train; {_MERGE_IT}."
            )


def _with_shortest(spec: ModelSpec, config: LoraConfig, key: str, names: Iterable[str]) -> LoraConfig:
    """Set a key to choose exactly those modules: by its default, their endings, or their whole names."""
    wanted = list(names)
    endings = list(dict.fromkeys(name.rpartition(".")[2] for name in wanted))
    for value in ([], endings):
        candidate = replace(config, **{key: value})  # type: ignore[arg-type]
        with suppress(UsageError):
            if _chosen(spec, candidate, key) == set(wanted):
                return candidate
    return replace(config, **{key: wanted})  # type: ignore[arg-type]


def _chosen(spec: ModelSpec, config: LoraConfig, key: str) -> set[str]:
    saved = choose_saved(spec.network, config)
    if key == "modules_to_save":
        return set(saved)
    bare = choose_parameters(spec, config)
    layers = choose_targets(spec, config, saved, {ending for endings in bare.values() for ending in endings})
    inside_saved = tuple(f"{module}." for module in saved)
    return {*layers, *(_target_name(name) for name in bare if not name.startswith(inside_saved))}


def _saved_parameters(spec: ModelSpec, config: LoraConfig) -> set[str]:
    modules = choose_saved(spec.network, config).items()
    return {name for own, module in modules for name, _ in module.named_parameters(own)}


def _target_name(parameter: str) -> str:
    return parameter.removesuffix(".weight")
