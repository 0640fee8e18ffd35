"""A language model that is published inside a multimodal one.

The run's network is the language model alone, in transformers' class for that. The whole model is built
only on the meta device, to learn where its files and its modules keep that language model.
"""

import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from launcher.common.errors import UsageError, first_line
from launcher.modeling.hf_config import as_exported
from launcher.modeling.hf_names import as_published, kept_in_fp32, outside_of, renamer
from launcher.modeling.hf_shrink import agree
from launcher.modeling.leftovers import Leftovers
from launcher.modeling.seeded_init import LazyPages
from launcher.modeling.source import ModelFolder
from launcher.modeling.spec import Publication, meta_parameters
from launcher.modeling.stored import Rename


class Wrapper:
    """The multimodal model around a language model."""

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
        """Some files hold a head of their own, though the whole model's config would tie it by default."""
        stated = self.source.stated | dict(self.source.model.overrides)
        if "tie_word_embeddings" not in stated and not self.settings.text_config.tie_word_embeddings:
            return False
        return self.skeleton.get_submodule(self.head).weight is self.skeleton.get_input_embeddings().weight

    def renamer(self, network: Any) -> Rename:
        """A key of another tower gets a name that the network lacks."""
        in_whole = renamer(self.skeleton, self.body, self.head)
        to_whole = self._namer(network)
        names = {to_whole(name): name for name in network.state_dict()}

        def rename(key: str) -> tuple[str, tuple[int, int] | None]:
            name, place = in_whole(key)
            return names.get(name, f"towers.{key}"), place

        return rename

    def leftovers(self, network: Any) -> Leftovers:
        is_tower = outside_of(self.skeleton, self.body, self.head)
        return Leftovers(self.source, self.skeleton, network, is_tower=is_tower)

    def publication(self, network: Any, text: dict[str, Any]) -> Publication:
        """`text` is the config.json that the language model would have alone."""
        stated = self.source.stated
        text = {key: value for key, value in text.items() if key != "architectures"}
        config = as_exported(stated, self.source)
        config |= {"text_config": text, "transformers_version": text.pop("transformers_version")}
        config["tie_word_embeddings"] = network.config.tie_word_embeddings
        if "vocab_size" in stated:
            config["vocab_size"] = network.config.vocab_size
        tensors = partial(as_published, self.skeleton)
        return Publication(config, self._namer(network), tensors, kept_in_fp32=kept_in_fp32(self.skeleton))

    def check_text_only(self, small: Any, tokens: Tensor, logits: Tensor) -> None:
        """Refuse a model that, given text, computes something else than its language model."""
        try:
            whole = self._build(small.config).eval()
            towers = [m for m in whole.modules() if isinstance(m, PreTrainedModel) and _is_tower(m, whole)]
            unused = {parameter for tower in towers for parameter in tower.parameters()}
            for module in whole.modules():
                for key, parameter in list(module.named_parameters(recurse=False)):
                    if parameter not in unused:  # untouched pages take no memory
                        setattr(module, key, nn.Parameter(torch.empty(parameter.shape)))
            for own, name in zip(_body_and_head(small), (self.body, self.head), strict=True):
                whole.set_submodule(name, small.get_submodule(own))
            found = whole(input_ids=tokens, use_cache=False).logits
        except Exception as error:
            cause = first_line(error)[:200]
            raise UsageError(
                f"{self.name} is not supported: on text alone it fails with `{cause}`."
            ) from None
        if not agree(found, logits):
            raise UsageError(f"{self.name} is not supported: on text it differs from its language model.")

    def _build(self, text: Any) -> Any:
        """Without the towers that need a package which is not installed."""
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
        """From a name in the language model to that in the whole."""
        places = dict(zip(_body_and_head(network), (self.body, self.head), strict=True))

        def name_in_whole(name: str) -> str:
            own = next(own for own in places if f"{name}.".startswith(f"{own}."))
            return places[own] + name.removeprefix(own)

        return name_in_whole

    def _check_added_tokens(self) -> None:
        parts = (getattr(self.settings, key, None) for key in self.settings.sub_configs)
        has_grown = self.settings.text_config.vocab_size > self.source.config().text_config.vocab_size
        if has_grown and any(hasattr(part, "vocab_offset") for part in parts):
            raise UsageError(
                f"{self.name} gives the ids after its text's to its other towers, so it cannot grow; "
                "name tokens that it has in data.special_tokens."
            )


def _body_and_head(model: Any) -> tuple[str, str]:
    """The names of the innermost model that holds the embedding, and of the head."""
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    bodies = [m for m in names if isinstance(m, PreTrainedModel) and embedding in m.modules()]
    return names[bodies[-1]], names[model.get_output_embeddings()]


def _is_tower(module: nn.Module, whole: Any) -> bool:
    return whole.get_input_embeddings() not in module.modules()
