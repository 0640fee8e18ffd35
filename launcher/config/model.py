"""The `model` group, and LoRA."""

from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from launcher.config.types import FfnWidth, Fraction, Heads, Layers, Positive, VocabSize, Width
from launcher.errors import Unfinished, UsageError

_PUBLISHED = ("path", "pretrained", "overrides", "trust_remote_code", "revision")
_KEYS = {  # what each kind takes; the built-in decoder takes all
    "hf": (*_PUBLISHED, "rope_theta", "rope_scaling"),
    "custom": ("target", "args", "vocab_size"),
}


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["llama", "hf", "custom"] = "llama"

    path: str | None = None  # a hub name or a folder
    pretrained: bool = True  # false: only the config of `path`, with random weights
    overrides: dict[str, Any] = field(default_factory=dict)  # laid over its config.json
    trust_remote_code: bool = False

    target: str | None = None  # of a custom model, or a subclass of the decoder: file.py:Name or module.Name
    args: dict[str, Any] = field(default_factory=dict)  # for that constructor

    # The shape of the built-in decoder. None takes it from `path`, else from `modeling.decoder.DecoderShape`.
    vocab_size: VocabSize | None = None  # None: the tokenizer's
    dim: Width | None = None
    layers: Layers | None = None
    heads: Heads | None = None
    kv_heads: Heads | None = None
    head_dim: Width | None = None
    ffn_dim: FfnWidth | None = None
    norm_eps: Positive | None = None
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None  # as in transformers: rope_type, factor, ...
    tie_embeddings: bool | None = None
    qkv_bias: bool | None = None
    qk_norm: bool | None = None
    init_std: Positive | None = None
    experts: Heads | None = None  # None: no mixture, and one feed-forward layer in each block
    active_experts: Heads | None = None  # for each token. None: 2
    expert_dim: FfnWidth | None = None  # None: ffn_dim
    shared_experts: Annotated[int, Ge(0), Le(64)] | None = None  # that every token goes through

    revision: str | None = None  # of a `path` on the hub: a branch, a tag or a commit
    pins: list[str] = field(default_factory=list)  # the first start's commits of the model and the tokenizer

    def __post_init__(self) -> None:
        takes_code = self.kind == "custom" or (self.kind == "llama" and self.target)
        for key in (f.name for f in fields(self) if getattr(self, f.name) not in (f.default, {})):
            if key in ("target", "args") and not takes_code:
                raise UsageError(f"model.{key} is for a model of your own; add model=custom.")
            if key == "vocab_size" and self.kind == "hf":
                raise UsageError(f"model=hf takes no model.vocab_size. {self.vocabulary_cure}")
            if key not in ("kind", "pins") and key not in _KEYS.get(self.kind, (key,)):
                place = "model.overrides, by its name in config.json" if self.kind == "hf" else "model.args"
                raise UsageError(f"model={self.kind} takes no model.{key}; set that in {place}.")
        if self.kind == "custom" and not self.target:
            raise Unfinished(
                "model=custom needs model.target, such as model.target=my_model.py:MyModel.", "model.target"
            )
        if not self.path and (self.kind == "hf" or self.overrides or self.trust_remote_code or self.revision):
            raise Unfinished(
                "This model needs model.path, a hub name or a folder with a config.json.", "model.path"
            )
        if self.path and find_spec("transformers") is None:
            raise UsageError("model.path needs transformers; run `pip install transformers`.")

    @property
    def vocabulary_cure(self) -> str:
        """For a key that asks for another vocabulary than that of `path`."""
        if self.pretrained:
            return """Remove it; the model grows for tokens that you name: "data.special_tokens=['TOKEN']"."""
        return "Set model.overrides.vocab_size instead."


@dataclass(frozen=True)
class MoeConfig:
    balance: Literal["auto", "loss", "bias", "none"] = "auto"
    weight: Positive | None = None  # of the loss (None: 0.01), or the bias's step (None: 0.001)
    rules: Literal[1, 2] | None = None  # None: the newest, or a resumed run's. 1: see docs/experts.md


@dataclass(frozen=True)
class LoraConfig:
    rank: Width | None = None  # None: every weight trains
    alpha: Positive | None = None  # None: twice the rank
    dropout: Fraction = 0.0
    targets: list[str] = field(default_factory=list)  # how their names end; none: every linear of the blocks
    modules_to_save: list[str] = field(default_factory=list)  # likewise; these train whole

    def __post_init__(self) -> None:
        if not self.rank and (self.alpha or self.dropout or self.targets or self.modules_to_save):
            raise UsageError("The lora keys have no effect without a rank; add lora.rank=16, for example.")
        if self.rank and find_spec("peft") is None:
            raise UsageError("lora.rank needs peft; run `pip install peft`.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0
