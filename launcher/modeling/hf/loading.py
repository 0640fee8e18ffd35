"""Mapping between a transformers model's parameters and the keys in its files, also if it is multimodal."""

import copy
import re
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from launcher.common.errors import UsageError, first_line
from launcher.modeling.hf.config import as_exported
from launcher.modeling.hf.probe import agree
from launcher.modeling.init import LazyPages
from launcher.modeling.pretrained import Leftovers
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import HFExportSpec, meta_parameters
from launcher.modeling.weight_files import Rename


def renamer(network: Any, *parts: str) -> Rename:
    """Return a function from stored keys to the network's names, by transformers' own conversion rules.

    `parts` limits it to those modules.
    """
    renamings, converters = _conversions(network)
    present, prefix = network.state_dict(), network.base_model_prefix
    if parts:
        inside = tuple(f"{part}." for part in parts)
        present = {name: tensor for name, tensor in present.items() if name.startswith(inside)}

    def rename(key: str) -> tuple[str, tuple[int, int] | None]:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, present)
        if name not in present:
            return key, None
        if pattern is None:
            return name, None
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            raise UsageError(
                f"transformers rearranges {key} as it loads it, which cannot be done by slices; load the "
                "model once, and save it with save_pretrained(folder, save_original_format=False)."
            )
        return name, (int(re.findall(r"\.(\d+)\.", key)[-1]), converter.source_patterns.index(pattern))

    return rename


def kept_in_fp32(model: Any) -> dict[torch.dtype, tuple[str, ...]]:
    """Return, by dtype, patterns of the names that transformers keeps in fp32 when it loads in that dtype."""
    always = tuple(model._keep_in_fp32_modules_strict or ())
    return {torch.bfloat16: always, torch.float16: (*always, *(model._keep_in_fp32_modules or ()))}


def _conversions(model: Any) -> tuple[list[Any], list[Any]]:
    """Return transformers' rules that rename the model's stored tensors, and those that rearrange them."""
    table = get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    return renamings, [entry for entry in table if isinstance(entry, loading.WeightConverter)]


def as_published(network: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return a parameter as the tensors that `save_pretrained` would write, which other programs read."""
    return loading.revert_weight_conversion(network, {name: tensor})


class Multimodal:
    """A multimodal model, of which a run trains only the language model.

    The run's network is the language model alone, in transformers' class for that. The full model is built
    only on the meta device, to learn where its files and its modules keep that language model.
    """

    def __init__(self, source: ModelFolder, settings: Any) -> None:
        self.source, self.settings, self.name = source, settings, f"The {settings.model_type} model"
        mappings = (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        kinds = [mapping[type(settings)] for mapping in mappings if type(settings) in mapping]
        if not kinds:
            raise UsageError(f"{self.name} is not a causal language model; set model.path to one.")
        self.kind: Any = kinds[0]
        with source.explained():
            self.skeleton = self._build(settings.text_config)
            self.body, self.head = _body_and_head(self.skeleton)
        self._check_added_tokens()

    def ties_embeddings(self) -> bool:
        """Return True if the language model's head is tied to its embedding.

        Some files hold a head of their own, though the full model's config would tie it by default.
        """
        stated = self.source.stated | dict(self.source.model.overrides)
        if "tie_word_embeddings" not in stated and not self.settings.text_config.tie_word_embeddings:
            return False
        return self.skeleton.get_submodule(self.head).weight is self.skeleton.get_input_embeddings().weight

    def renamer(self, network: Any) -> Rename:
        """Return a function from stored keys to the network's names. Other towers' keys get unused names."""
        in_full = renamer(self.skeleton, self.body, self.head)
        to_full = self._namer(network)
        names = {to_full(name): name for name in network.state_dict()}

        def rename(key: str) -> tuple[str, tuple[int, int] | None]:
            name, place = in_full(key)
            return names.get(name, f"towers.{key}"), place

        return rename

    def leftovers(self, network: Any) -> Leftovers:
        conversions, present = _conversions(self.skeleton), self.skeleton.state_dict()

        def is_tower(key: str) -> bool:
            name, _ = loading.rename_source_key(key, *conversions, self.skeleton.base_model_prefix, present)
            return not name.startswith((f"{self.body}.", f"{self.head}."))

        return Leftovers(self.source, self.skeleton, network, is_tower=is_tower)

    def hf_export(self, network: Any, text: dict[str, Any]) -> HFExportSpec:
        """Describe the export of the full model. `text` is the language model's own config.json."""
        stated = self.source.stated
        text = {key: value for key, value in text.items() if key != "architectures"}
        config = as_exported(stated, self.source)
        config |= {"text_config": text, "transformers_version": text.pop("transformers_version")}
        config["tie_word_embeddings"] = network.config.tie_word_embeddings
        if "vocab_size" in stated:
            config["vocab_size"] = network.config.vocab_size
        tensors = partial(as_published, self.skeleton)
        return HFExportSpec(config, self._namer(network), tensors, kept_in_fp32=kept_in_fp32(self.skeleton))

    def check_text_only(self, small: Any, tokens: Tensor, logits: Tensor) -> None:
        """Refuse a model that, given text, computes something else than its language model."""
        try:
            full = self._build(small.config).eval()
            models = [module for module in full.modules() if isinstance(module, PreTrainedModel)]
            towers = [model for model in models if full.get_input_embeddings() not in model.modules()]
            unused = {parameter for tower in towers for parameter in tower.parameters()}
            for module in full.modules():
                for key, parameter in list(module.named_parameters(recurse=False)):
                    if parameter not in unused:  # untouched pages take no memory
                        setattr(module, key, nn.Parameter(torch.empty(parameter.shape)))
            for own, name in zip(_body_and_head(small), (self.body, self.head), strict=True):
                full.set_submodule(name, small.get_submodule(own))
            found = full(input_ids=tokens, use_cache=False).logits
        except Exception as error:
            cause = f"on text alone it fails with `{first_line(error)[:200]}`"
            raise UsageError(f"{self.name} is not supported: {cause}.") from None
        if not agree(found, logits):
            raise UsageError(f"{self.name} is not supported: on text it differs from its language model.")

    def _build(self, text: Any) -> Any:
        """Build the full model on the meta device, without towers that need a missing package."""
        settings, from_config = copy.deepcopy(self.settings), AutoModel.from_config
        settings.text_config = copy.deepcopy(text)

        def if_installed(config: Any, **options: Any) -> nn.Module:
            try:
                return from_config(config, **options)
            except ImportError:
                return nn.Identity()

        lenient = patch.object(AutoModel, "from_config", if_installed)
        with torch.random.fork_rng(devices=[]), meta_parameters(), LazyPages(), lenient:
            return self.kind._from_config(settings, attn_implementation="eager", dtype=torch.float32)

    def _namer(self, network: Any) -> Any:
        """Return a function from a name in the language model to that in the full model."""
        places = dict(zip(_body_and_head(network), (self.body, self.head), strict=True))

        def name_in_full(name: str) -> str:
            own = next(own for own in places if f"{name}.".startswith(f"{own}."))
            return places[own] + name.removeprefix(own)

        return name_in_full

    def _check_added_tokens(self) -> None:
        parts = (getattr(self.settings, key, None) for key in self.settings.sub_configs)
        has_grown = self.settings.text_config.vocab_size > self.source.config().text_config.vocab_size
        if has_grown and any(hasattr(part, "vocab_offset") for part in parts):
            raise UsageError(
                f"{self.name} gives the ids after its text's to its other towers, so it cannot grow; "
                "name tokens that it has in data.special_tokens."
            )


def _body_and_head(model: Any) -> tuple[str, str]:
    """Return the names of the innermost model that holds the embedding, and of the head."""
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    bodies = [m for m in names if isinstance(m, PreTrainedModel) and embedding in m.modules()]
    return names[bodies[-1]], names[model.get_output_embeddings()]
