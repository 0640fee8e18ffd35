"""What the config of a new stage takes from the run that `train.init_from` names.

A stage starts from everything that an export of that run would hold: its model, tokenizer and chat template.
"""

from dataclasses import asdict, replace
from typing import Any

from launcher.config.model import LoraConfig
from launcher.config.parse import schema_keys
from launcher.config.schema import Config

Stored = dict[str, Any]  # a checkpoint's config

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_TOKENIZER_KEYS = ("data.tokenizer", "data.chat_template", "data.template_args", "data.eos_token")
ADAPTER_KEYS = ("rank", "alpha", "targets", "modules_to_save")


def carried_keys(*, with_adapters: bool) -> list[str]:
    """Return the keys that a stage on other data takes over. `with_adapters` if both stages use LoRA."""
    keys = [key for key in schema_keys() if key.startswith("model.")]
    if with_adapters:
        keys += [f"lora.{name}" for name in ADAPTER_KEYS]
    return [*keys, *_TOKENIZER_KEYS]


def continues_adapters(config: Config, source: Stored) -> bool:
    """Return True if the stage trains the source's own LoRA adapters. Otherwise any are merged."""
    old, new = asdict(LoraConfig()) | source["lora"], asdict(config.lora)
    old_ids = old["token_ids"] or []
    keeps_tokens = new["token_ids"] is None or new["token_ids"][: len(old_ids)] == old_ids
    is_alike = all(old[name] == new[name] for name in ADAPTER_KEYS)
    return bool(config.lora.rank) and is_alike and keeps_tokens


def as_stage_of(config: Config, source: Stored) -> Config:
    """Fill in what the source's config decides: the tokens that it added, and where LoRA's base is kept."""
    model = replace(config.model, added_tokens=added_tokens(source) or None)
    if source["model"].get("untie_head"):
        model = replace(model, untie_head=True)
    lora = config.lora
    if lora.rank and (source["lora"].get("save_base") or not continues_adapters(config, source)):
        lora = replace(lora, save_base=True)
    return replace(config, model=model, lora=lora)


def added_tokens(stored: Stored) -> list[str]:
    """Return the tokens that a run and its earlier stages added, in the order of their ids."""
    data = stored["data"]
    of_template = CHATML_TOKENS if data.get("chat_template") == "chatml" else ()
    earlier = stored["model"].get("added_tokens") or ()
    return list(dict.fromkeys([*earlier, *of_template, *data.get("special_tokens", ())]))
