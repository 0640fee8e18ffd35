"""The `data` group."""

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

_HOLDS_SECRET = re.compile(
    r"\w://[^/@]*:[^/@]*@|^s3a?://[^/]*:|^https?://.*\?.*="
)  # a password, or a signed query


@dataclass(frozen=True)
class MixPart:
    """One source of a mixture. A key left at None takes the value it has under `data`."""

    path: str
    """As `data.path`."""
    weight: Positive = 1.0
    """Its share of the rows, relative to the other parts."""
    source: Literal["files", "hub"] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    token_dtype: TokenDtype | None = None
    name: str | None = None
    """With a name, its own held-out part is scored as `eval_loss/NAME`."""
    columns: dict[str, ColumnMeaning] | None = None
    ignore_columns: list[str] | None = None


@dataclass(frozen=True)
class EvalSet:
    """Held-out data that are scored by themselves. A key left at None takes the value it has under `data`."""

    name: str
    """It is scored as `eval_loss/NAME`."""
    path: str
    """As `data.eval_path`."""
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
    """What is trained on and what is held out, and how it becomes rows of tokens."""

    source: Literal["stdlib", "files", "hub"] = "stdlib"
    """Where the data are: Python's language reference for a demo, files, or a Hugging Face data set."""
    path: str | None = None
    """A file, a folder, a glob or a URL; or the name of a hub data set."""
    mix: list[MixPart] = dataclasses.field(default_factory=list)
    """Several weighted sources in place of `data.path`, as in `[{path: web/, weight: 3, name: web}]`."""

    subset: str | None = None
    """The configuration of a hub data set."""
    split: str = "train"
    """The split of a hub data set that is trained on."""
    eval_split: str | None = None
    """The split of a hub data set that is held out."""
    revision: str | None = None
    """The branch, tag or commit of a hub data set."""

    eval_path: str | None = None
    """The held-out, or validation, data."""
    eval_fraction: Fraction | Literal["auto"] = "auto"
    """The share of each source's tokens that is held out when no validation data are named. `auto` takes a
    random sample: 1% of a large source, and 10% to 20% of a small one."""
    eval_max_tokens: Count = 1_000_000
    """The most tokens that `data.eval_fraction` holds out of a source."""

    field: str | None = None
    """The field of a row that holds its text, messages or ids. Unset, the usual names are tried."""
    prompt_field: str | None = None
    """The field that holds the prompt, which carries no loss."""
    completion_field: str | None = None
    """The field that holds the answer to the prompt."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What a document is in a plain text file."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""
    quoting: bool | Literal["auto"] = "auto"
    """Whether quotes enclose CSV cells. `auto` trusts them unless they look stray."""
    token_dtype: TokenDtype | None = None
    """The type of the ids in token files with no header or index. Unset, it is told from the first bytes."""
    eos_id: Annotated[int, Ge(0), Lt(MAX_VOCAB)] | None = None
    """The id that ends a document in token files. Unset, it is the tokenizer's."""
    max_record_mb: Annotated[float, Gt(0), Le(2**20)] = 32
    """A record of more megabytes than this is refused."""
    skip_bad_rows: bool = False
    """Whether a malformed row is skipped and counted. Otherwise it stops the run."""

    tokenizer: str | None = None
    """`bytes`, a hub name or a folder. Unset, it is the model's own if it has one, and else `bytes`."""
    chat: bool | Literal["auto"] = "auto"
    """Whether prompt and completion go through the chat template. `auto` uses one if there is one."""
    chat_template: str | None = None
    """A Jinja file, or `chatml`. Unset, it is the tokenizer's own."""
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments of the chat template, such as `enable_thinking`."""
    special_tokens: list[str] = dataclasses.field(default_factory=list)
    """Tokens to add to the tokenizer. The embedding grows for them."""
    packing: Literal["auto", "concat", "fit", "none"] = "auto"
    """What a training sequence holds: the next tokens wherever they end (`concat`), whole examples (`fit`),
    or one example and padding (`none`). `auto` is `fit` for examples with a prompt, and `concat` for text."""
    overlong: Literal["auto", "split", "truncate", "drop"] = "auto"
    """What becomes of an example that is longer than a sequence, under `fit` or `none`. `auto` splits a
    text, and truncates an example with a prompt, whose second part would lack that prompt."""
    shuffle: bool = True
    """Whether each epoch has the rows in a new order. Otherwise they keep the order of the files."""

    streaming: bool = False
    """Whether the data are tokenised as they are read, and not into the cache first."""
    stream_lanes: Annotated[int, Ge(1), Le(2**16)] = 16
    """The places of a stream that are read at once. The ranks share them out."""
    stream_block: Annotated[int, Ge(1), Le(2**30)] = 262_144
    """The characters that each lane adds to a stream's shuffle window."""
    cache_dir: str | None = None
    """The folder of the token cache. Unset, it is `$MESHLAUNCH_CACHE`, or else `~/.cache/meshlaunch`."""
    pins: list[str] = dataclasses.field(default_factory=list)
    """The commits of the hub data sets, which the first start fills in."""

    eval_seed: Natural | None = None
    """The seed that chooses the held-out part at random. Unset, a number in `data.eval_fraction` holds out
    the end of the data."""
    eval_sets: list[EvalSet] = dataclasses.field(default_factory=list)
    """More held-out data, each scored by itself, as in `[{name: code, path: code.jsonl}]`."""
    repack: bool = True
    """When a new phase changes the row length or the packing, whether the unseen rest of each source's
    epoch is packed anew. Otherwise the next epoch begins."""
    max_expansion: Annotated[float, Ge(1), Le(10**12)] = 200
    """A compressed file is refused if it expands to more than this many times its size, beyond the first
    64 MB."""
    eos_token: str | None = None
    """The special token that ends a text. Unset, it is the tokenizer's, or else the model's. An empty string
    trains without one."""
    columns: dict[str, ColumnMeaning] = dataclasses.field(default_factory=dict)
    """What further columns mean, by name, as in `data.columns.passage=context`."""
    ignore_columns: list[str] = dataclasses.field(default_factory=list)
    """Columns and message keys to train without. A pattern such as `*` matches only those that nothing
    reads."""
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
                "documents wherever a row ends; set data.packing=fit or none."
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
        self.parts()  # each is checked as it is made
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
        """The config of each training source on its own, and its weight."""
        return [(self._of(part), part.weight) for part in self.mix] or [(self, 1.0)]

    def named_sets(self) -> dict[str, "DataConfig"]:
        """For each of `eval_sets`, a config that has it as `eval_path`."""
        sets = {}
        for entry in self.eval_sets:
            source = entry.source or self.source.replace("stdlib", "files")
            own = self._of(entry, source=source, eval_split=entry.split)
            sets[entry.name] = dataclasses.replace(own, path=None, eval_path=entry.path)
        return sets

    def _of(self, entry: MixPart | EvalSet, **more: Any) -> "DataConfig":
        keys = {key: value for key, value in vars(entry).items() if value is not None and key in vars(self)}
        if keys.keys() & {"field", "prompt_field", "completion_field"}:
            keys = {"field": None, "prompt_field": None, "completion_field": None, "columns": {}, **keys}
        if entry.source == "files":
            keys = {"subset": None, "split": "train", "eval_split": None, "revision": None, **keys}
        return dataclasses.replace(self, mix=[], eval_sets=[], **keys | more)


CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
