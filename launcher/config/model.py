"""The `model`, `moe`, `lora` and `teacher` keys."""

from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from launcher.common.errors import Unfinished, UsageError
from launcher.config.types import FfnWidth, Fraction, Heads, Layers, Natural, Positive, VocabSize, Width

_LOADING_KEYS = ("base", "use_adapter", "skip_tensors")
_PUBLISHED_MODEL_KEYS = ("path", "pretrained", "overrides", "trust_remote_code", "revision", *_LOADING_KEYS)
_COMMON_KEYS = ("kind", "pins", "added_tokens")
_KEYS_BY_KIND = {  # what each kind takes; the built-in decoder takes all
    "hf": (*_PUBLISHED_MODEL_KEYS, "rope_theta", "rope_scaling", "untie_head"),
    "custom": ("target", "args", "vocab_size"),
}


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["llama", "hf", "custom"] = "llama"
    """The model's implementation. `llama` is the built-in decoder, `hf` is a causal language model of
    transformers, and `custom` is your own `nn.Module`."""

    path: str | None = None
    """The hub name, folder or URL of a published model or of a peft adapter. Its tokenizer becomes the run's
    default."""
    pretrained: bool = True
    """Whether the weights of `model.path` are loaded. With `false`, only its config is used, and the weights
    are random."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Keys to change in the `config.json` of `model.path`, as in `model.overrides.attn_pdrop=0.0`."""
    trust_remote_code: bool = False
    """Whether the modelling code that comes with `model.path` may run."""

    target: str | None = None
    """The class of your own model, or a subclass of the built-in decoder, as `file.py:Name` or
    `module.Name`."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the constructor of `model.target`."""

    vocab_size: VocabSize | None = None
    """The number of rows in the embedding. With null, it follows from `model.path`, the tokenizer or the ids
    in the data."""
    dim: Width | None = None
    """The hidden size, which is the width of the embedding and of each block's input."""
    layers: Layers | None = None
    """The number of transformer blocks."""
    heads: Heads | None = None
    """The number of attention heads for queries."""
    kv_heads: Heads | None = None
    """The number of heads for keys and values, which must divide `model.heads`. Fewer than those give
    grouped-query attention (GQA). With null, there are as many."""
    head_dim: Width | None = None
    """The width of an attention head. With null, it is `model.dim` divided by `model.heads`."""
    ffn_dim: FfnWidth | None = None
    """The intermediate size of the SwiGLU feed-forward layer."""
    norm_eps: Positive | None = None
    """The epsilon of RMSNorm. With null, it is 1e-5."""
    rope_theta: Positive | None = None
    """The base of the rotary position embeddings (RoPE), also under `model=hf`. With null, it is that of
    `model.path`, or 10,000."""
    rope_scaling: dict[str, Any] | None = None
    """RoPE scaling for a longer context, also under `model=hf`. It takes transformers' keys, with a
    `rope_type` such as `linear`, `llama3` or `yarn`, and replaces the model's own scaling."""
    tie_embeddings: bool | None = None
    """Whether the output head shares the embedding's weight. With null, it does not."""
    qkv_bias: bool | None = None
    """Whether the query, key and value projections have biases, as in Qwen2. With null, they have none."""
    qk_norm: bool | None = None
    """Whether each head's queries and keys go through an RMSNorm, as in Qwen3. With null, they do not."""
    init_std: Positive | None = None
    """The standard deviation of the initial weights. With null, it is 0.02. For a block's two output
    projections, it is divided by the square root of twice `model.layers`."""
    experts: Heads | None = None
    """The number of experts in each block, which makes the model a mixture of experts (MoE). With null, each
    block has one feed-forward layer."""
    active_experts: Heads | None = None
    """The number of experts that each token chooses (top-k). With null, it is 2, or 1 if there are only two
    experts."""
    expert_dim: FfnWidth | None = None
    """The intermediate size of each expert. With null, it is `model.ffn_dim`."""
    shared_experts: Annotated[int, Ge(0), Le(64)] | None = None
    """The number of further experts that every token goes through. With null, there are none."""

    revision: str | None = None
    """The branch, tag or commit of a `model.path` on the hub, for its tokenizer too."""
    pins: list[str] = field(default_factory=list)
    """The hub commits of the model and the tokenizer, which a run fills in at its first launch and then keeps
    to."""
    added_tokens: list[str] | None = None
    """A run fills this in with the tokens that earlier stages added, so that they keep their ids."""
    untie_head: bool | None = None
    """Whether the head has a weight of its own, though the model ties it to the embedding. A run sets this if
    it starts from weights in which the two differ."""
    base: str | None = None
    """The hub name, folder or URL of the base model of an adapter in `model.path`. With null, it is the one
    that the adapter names."""
    use_adapter: bool | None = None
    """Whether a peft adapter in `model.path` is applied. With null, it is. With `false`, only the base model
    is loaded."""
    skip_tensors: list[str] | None = None
    """Patterns of stored tensors to leave out, as in `['score.*']`. Otherwise an unknown tensor that the
    model has no place for is refused."""

    def __post_init__(self) -> None:
        takes_code = self.kind == "custom" or (self.kind == "llama" and self.target)
        for key in (f.name for f in fields(self) if getattr(self, f.name) not in (f.default, {})):
            if key in ("target", "args") and not takes_code:
                raise UsageError(f"model.{key} is for a model of your own; add model=custom.")
            if key == "vocab_size" and self.kind == "hf":
                raise UsageError(f"model=hf takes no model.vocab_size. {self.vocabulary_fix}")
            if key not in _COMMON_KEYS and key not in _KEYS_BY_KIND.get(self.kind, (key,)):
                place = "model.overrides, by its name in config.json" if self.kind == "hf" else "model.args"
                raise UsageError(f"model={self.kind} takes no model.{key}; set that in {place}.")
        if self.kind == "custom" and not self.target:
            raise Unfinished(
                "model=custom needs model.target, such as model.target=my_model.py:MyModel.", "model.target"
            )
        has_loading_keys = self.revision or self.base or self.skip_tensors or self.use_adapter is not None
        needs_path = self.kind == "hf" or self.overrides or self.trust_remote_code or has_loading_keys
        if needs_path and not self.path:
            raise Unfinished(
                "This model needs model.path, a hub name or a folder with a config.json.", "model.path"
            )
        if self.path and find_spec("transformers") is None:
            raise UsageError("model.path needs transformers; run `pip install transformers`.")

    @property
    def vocabulary_fix(self) -> str:
        """The advice for an error about a key that asks for another vocabulary than that of `path`."""
        if self.pretrained:
            return """Remove it; the model grows for tokens that you name: "data.special_tokens=['TOKEN']"."""
        return "Set model.overrides.vocab_size instead."


@dataclass(frozen=True)
class MoeConfig:
    balance: Literal["auto", "loss", "bias", "none"] = "auto"
    """The kind of load balancing. `loss` adds the Switch auxiliary loss, and `bias` adjusts the router's bias
    as DeepSeek-V3 does. `auto` follows a published model's own config and routers, and is otherwise `loss`
    from scratch and `none` in fine-tuning."""
    weight: Positive | None = None
    """The weight of the auxiliary loss, or the size of the bias's step. With null, these are 0.01, or what
    the model's config asks for, and 0.001."""


@dataclass(frozen=True)
class LoraConfig:
    rank: Width | None = None
    """The rank of each adapter, which turns LoRA on. With null, the model's own weights train. If
    `model.path` is an adapter, that continues to train, and fills in the other `lora` keys that are unset."""
    alpha: Positive | None = None
    """An adapter's output is scaled by this divided by `lora.rank`. With null, it is twice the rank."""
    dropout: Fraction | None = None
    """The probability of dropout on the adapters' inputs. Its masks depend on the mesh. With null, there is
    none."""
    targets: list[str] = field(default_factory=list)
    """The layers that get an adapter, by the ends of their names, as in `[q_proj,v_proj]`. If it is empty,
    every linear layer of the blocks gets one, and so do experts and routers."""
    modules_to_save: list[str] = field(default_factory=list)
    """The modules that are trained in full beside the adapters, by the ends of their names, as in
    `[embed_tokens,lm_head]`."""
    token_ids: list[Natural] | None = None
    """The tokens whose rows of the embedding and the head train beside the adapters. With null, they are the
    added tokens and those of the chat template, as far as the model has not learnt them. `[]` trains none."""
    save_base: bool | None = None
    """Whether checkpoints hold the frozen weights too, in fp32. A run sets this if they come from
    `train.init_from`. With `true`, an adapter in `model.path` is merged into them, and new adapters train."""
    rank_is_default: bool | None = None
    """Whether the rank of an adapter in `model.path` replaces `lora.rank`. It is set if the rank comes from a
    packaged recipe."""
    quantize: Literal["nf4"] | None = None
    """With `nf4`, the frozen linear layers and experts are held in 4 bits (QLoRA), through bitsandbytes."""

    def __post_init__(self) -> None:
        if not self.rank and any(vars(self).values()):
            raise UsageError("The lora keys have no effect without a rank; add lora.rank=16, for example.")
        if self.token_ids and len(set(self.token_ids)) < len(self.token_ids):
            raise UsageError("lora.token_ids lists a token twice; list each once.")
        if self.rank and find_spec("peft") is None:
            raise UsageError("lora.rank needs peft; run `pip install peft`.")
        _check_can_quantize("lora", self.quantize)

    @property
    def trains_adapter(self) -> bool:
        """Whether an adapter in `model.path` continues to train. Otherwise it is merged."""
        return bool(self.rank and not self.save_base)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


@dataclass(frozen=True)
class TeacherConfig:
    path: str | None = None
    """The teacher, as a hub name, a model's folder or URL, a run or a checkpoint. Its tokenizer must give
    each token id the meaning that the student's does."""
    revision: str | None = None
    """The branch, tag or commit of a teacher on the hub."""
    trust_remote_code: bool = False
    """Whether the teacher's own modelling code may run."""
    quantize: Literal["nf4"] | None = None
    """With `nf4`, the teacher's linear layers and experts are held in 4 bits, through bitsandbytes."""
    offload: bool = False
    """Whether the teacher's weights are kept in host memory, and fetched a block at a time."""

    def __post_init__(self) -> None:
        _check_can_quantize("teacher", self.quantize)


def _check_can_quantize(group: str, quantize: str | None) -> None:
    if quantize and find_spec("bitsandbytes") is None:
        raise UsageError(f"{group}.quantize needs bitsandbytes; run `pip install bitsandbytes`.")
