"""The `data` keys."""

import codecs
import dataclasses
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from launcher.common.errors import Unfinished, UsageError
from launcher.config.types import MAX_VOCAB, Count, Fraction, Natural, Positive

TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
ColumnMeaning = Literal[
    "context",
    "input",
    "system",
    "history",
    "reasoning",
    "tools",
    "documents",
    "label",
    "weight",
    "chosen",
    "rejected",
]

# A URL with a password, or with a signed query.
_HOLDS_SECRET = re.compile(r"\w://[^/@]*:[^/@]*@|^s3a?://[^/]*:|^https?://.*\?.*=")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


@dataclass(frozen=True)
class MixPart:
    """One source of a data mix. A key left at None takes the value it has under `data`."""

    path: str
    """The source's location, in the same form as `data.path`."""
    weight: Positive = 1.0
    """Its share of the training sequences, relative to the other sources."""
    source: Literal["files", "hub"] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    token_dtype: TokenDtype | None = None
    name: str | None = None
    """If this is set, the source's own validation split is scored as `eval_loss/NAME`."""
    columns: dict[str, ColumnMeaning] | None = None
    ignore_columns: list[str] | None = None


@dataclass(frozen=True)
class EvalSet:
    """A validation set that is scored separately. A key left at None takes the value it has under `data`."""

    name: str
    """The name under which the set is scored, as `eval_loss/NAME`."""
    path: str
    """The set's location, in the same form as `data.eval_path`."""
    source: Literal["files", "hub"] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    token_dtype: TokenDtype | None = None
    columns: dict[str, ColumnMeaning] | None = None
    ignore_columns: list[str] | None = None


@dataclass(frozen=True)
class DataConfig:
    """The training and validation data, and how they become sequences of tokens."""

    source: Literal["stdlib", "files", "hub"] = "stdlib"
    """Where the data come from: `stdlib` is Python's language reference, for a demo, `files` is your own
    files, and `hub` is a Hugging Face data set."""
    path: str | None = None
    """A file, a folder, a glob or a URL; or the name of a hub data set."""
    mix: list[MixPart] = dataclasses.field(default_factory=list)
    """Several weighted sources in place of `data.path`, as in `[{path: web/, weight: 3, name: web}]`."""

    subset: str | None = None
    """The configuration of a hub data set."""
    split: str = "train"
    """The split of a hub data set that is used for training."""
    eval_split: str | None = None
    """The split of a hub data set that is used for validation."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""

    eval_path: str | None = None
    """The validation data."""
    eval_fraction: Fraction | Literal["auto"] = "auto"
    """The fraction of each source's tokens that is held out for validation when no validation data are named.
    `auto` takes a random sample: 1% of a large source, and 10% to 20% of a small one."""
    eval_max_tokens: Count = 1_000_000
    """The maximum number of tokens that `data.eval_fraction` holds out of a source."""

    field: str | None = None
    """The field of an example that holds its text, messages or token ids. With null, the usual names are
    tried."""
    prompt_field: str | None = None
    """The field that holds the prompt, which is masked from the loss."""
    completion_field: str | None = None
    """The field that holds the answer to the prompt."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in a plain text file."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    quoting: bool | Literal["auto"] = "auto"
    """Whether quotes enclose CSV cells. `auto` trusts them unless they look stray."""
    token_dtype: TokenDtype | None = None
    """The dtype of the ids in token files with no header or index. With null, it is detected from the first
    bytes."""
    eos_id: Annotated[int, Ge(0), Lt(MAX_VOCAB)] | None = None
    """The id that ends a document in token files. With null, it is the tokenizer's."""
    max_record_mb: Annotated[float, Gt(0), Le(2**20)] = 32
    """The maximum size of one record of a data file, in megabytes. A larger one is refused."""
    skip_bad_rows: bool = False
    """Whether a malformed example is skipped and counted. Otherwise it stops the run."""

    tokenizer: str | None = None
    """`bytes`, a hub name or a folder. With null, it is the model's own if it has one, and else `bytes`."""
    chat: bool | Literal["auto"] = "auto"
    """Whether prompt and completion go through the chat template. `auto` uses one if there is one."""
    chat_template: str | None = None
    """A Jinja file, or `chatml`. With null, it is the tokenizer's own."""
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments of the chat template, such as `enable_thinking`."""
    special_tokens: list[str] = dataclasses.field(default_factory=list)
    """Tokens to add to the tokenizer. The embedding grows for them."""
    packing: Literal["auto", "concat", "fit", "none"] = "auto"
    """How examples are packed into sequences. `concat` joins them and cuts wherever a sequence ends, `fit`
    packs whole examples, and `none` pads one example to a sequence. `auto` is `fit` for examples with a
    prompt, and `concat` for text."""
    overlong: Literal["auto", "split", "truncate", "drop"] = "auto"
    """What happens to an example that is longer than a sequence, when `data.packing` is `fit` or `none`.
    `auto` splits a text, and truncates an example with a prompt, whose second part would lack that prompt."""
    shuffle: bool = True
    """Whether the training data are shuffled anew for each epoch. Otherwise they keep the order of the
    files."""

    streaming: bool = False
    """Whether the data are tokenised as they are read, instead of into the cache before training."""
    stream_lanes: Annotated[int, Ge(1), Le(2**16)] = 16
    """The number of positions (lanes) at which a stream is read at once. They are divided among the ranks."""
    stream_block: Annotated[int, Ge(1), Le(2**30)] = 262_144
    """The number of characters that each lane adds to a stream's shuffle window."""
    cache_dir: str | None = None
    """The folder of the token cache. With null, it is `$MESHLAUNCH_CACHE`, or else `~/.cache/meshlaunch`."""
    pins: list[str] = dataclasses.field(default_factory=list)
    """The commits of the hub data sets, which a run fills in at its first launch."""

    eval_seed: Natural | None = None
    """The seed that chooses the validation split at random. With null, a number in `data.eval_fraction` holds
    out the end of the data."""
    eval_sets: list[EvalSet] = dataclasses.field(default_factory=list)
    """Further validation sets, each scored separately, as in `[{name: code, path: code.jsonl}]`."""
    repack: bool = True
    """Whether the unseen rest of each source's epoch is repacked when a new phase changes the sequence length
    or the packing. Otherwise the next epoch begins."""
    max_expansion: Annotated[float, Ge(1), Le(10**12)] = 200
    """A compressed file is refused if it expands to more than this many times its size, beyond the first
    64 MB."""
    eos_token: str | None = None
    """The special token that ends a text. With null, it is the tokenizer's, or else the model's. An empty
    string trains without one."""
    columns: dict[str, ColumnMeaning] = dataclasses.field(default_factory=dict)
    """What further columns mean, by name, as in `data.columns.passage=context`."""
    ignore_columns: list[str] = dataclasses.field(default_factory=list)
    """Columns and message keys to ignore. A pattern such as `*` matches only those that nothing reads."""
    ignore_files: list[str] = dataclasses.field(default_factory=list)
    """Patterns of the files to leave out of a folder or a glob, such as `*.html`."""

    def __post_init__(self) -> None:
        if any(_HOLDS_SECRET.search(path or "") for path in (self.path, self.eval_path)):
            raise UsageError(
                "A URL of the data has a password or a query, and a run stores its config. Leave that out, "
                "and give the keys in the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if self.path and self.mix:
            raise UsageError("data.path and data.mix are both set; make data.path a part of data.mix.")
        if self.source == "stdlib" and (self.path or self.mix):
            raise UsageError(
                f"data=stdlib does not read data.{'path' if self.path else 'mix'}; "
                "add data=files for local files or data=hub for a hub data set."
            )
        if self.source != "stdlib" and not (self.path or self.mix or self.eval_path or self.eval_sets):
            example = "corpus.jsonl (a file, folder or glob)" if self.source == "files" else "OWNER/NAME"
            raise Unfinished(f"data={self.source} needs data.path, such as data.path={example}.", "data.path")
        if self.field and (self.prompt_field or self.completion_field):
            raise UsageError(
                "data.field names a whole document, data.prompt_field and data.completion_field "
                "its two halves; set one or the other."
            )
        self._check_columns()
        hub = self.source == "hub" or any(part.source == "hub" for part in self.mix)
        if not hub and (self.subset or self.eval_split or self.revision or self.split != "train"):
            raise UsageError(
                "data.subset, data.split, data.eval_split and data.revision are for data=hub; "
                "with files, name them in data.path and data.eval_path."
            )
        if self.overlong in ("truncate", "drop") and self.packing == "concat":
            raise UsageError(
                f"data.overlong={self.overlong} has no effect with data.packing=concat, which cuts "
                "documents wherever a sequence ends; set data.packing=fit or none."
            )
        if not all(map(str.strip, self.special_tokens)):
            raise UsageError("data.special_tokens has a token that is blank; leave it out.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise UsageError(f"data.encoding={self.encoding} is unknown; try utf-8 or cp1252.") from None
        if self.eval_seed is not None and self.streaming:
            raise UsageError(
                "data.eval_seed picks from all of the data, and a stream holds out its first records. "
                "Set data.eval_seed=null, and name a random sample with data.eval_path."
            )
        names = [part.name for part in self.mix if part.name is not None]
        names += [entry.name for entry in self.eval_sets]
        for name in names:
            if not re.fullmatch(r"\w[\w.-]*", name) or names.count(name) > 1:
                raise UsageError(
                    f"{name!r} cannot name a metric. Give each part of data.mix and data.eval_sets a name "
                    "of its own, made of letters, digits, dots, hyphens and underscores."
                )
        self.parts()  # building each source's config checks it
        self.named_sets()

    def _check_columns(self) -> None:
        named = [self.field, self.prompt_field, self.completion_field, *self.columns, *self.ignore_columns]
        for name in filter(None, (self.field, self.prompt_field, self.completion_field, *self.columns)):
            if named.count(name) > 1:
                raise UsageError(
                    f"The column {name!r} has two meanings. Name it in only one of data.field, "
                    "data.prompt_field, data.completion_field, data.columns and data.ignore_columns."
                )

    def for_examples(self, *, has_prompts: bool) -> "DataConfig":
        """Return the config with `auto` in `packing` and `overlong` settled for one kind of example."""
        packing, overlong = self.packing, self.overlong
        if packing == "auto":
            packing = "fit" if has_prompts or overlong in ("truncate", "drop") else "concat"
        if overlong == "auto":
            overlong = "truncate" if has_prompts and packing != "concat" else "split"
        return dataclasses.replace(self, packing=packing, overlong=overlong)

    def parts(self) -> list[tuple["DataConfig", float]]:
        """Return the config and the weight of each training source."""
        return [(self._config_for(part), part.weight) for part in self.mix] or [(self, 1.0)]

    def named_sets(self) -> dict[str, "DataConfig"]:
        """Return, by name, a config for each of `eval_sets` that has the set as its `eval_path`."""
        sets = {}
        for entry in self.eval_sets:
            source = entry.source or self.source.replace("stdlib", "files")
            own = self._config_for(entry, source=source, eval_split=entry.split)
            sets[entry.name] = dataclasses.replace(own, path=None, eval_path=entry.path)
        return sets

    def _config_for(self, entry: MixPart | EvalSet, **more: Any) -> "DataConfig":
        keys = {key: value for key, value in vars(entry).items() if value is not None and key in vars(self)}
        if keys.keys() & {"field", "prompt_field", "completion_field"}:
            keys = {"field": None, "prompt_field": None, "completion_field": None, "columns": {}, **keys}
        if entry.source == "files":
            keys = {"subset": None, "split": "train", "eval_split": None, "revision": None, **keys}
        return dataclasses.replace(self, mix=[], eval_sets=[], **keys | more)
