"""The `data` group."""

import codecs
import dataclasses
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from launcher.config.types import MAX_VOCAB, Count, Fraction, Positive
from launcher.errors import Unfinished, UsageError

TokenDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]

_HOLDS_SECRET = re.compile(
    r"\w://[^/@]*:[^/@]*@|^s3a?://[^/]*:|^https?://.*\?.*="
)  # a password, or a signed query


@dataclass(frozen=True)
class MixPart:
    """One source of a mixture. A key left at None takes the value it has under `data`."""

    path: str
    weight: Positive = 1.0  # its share of the rows, relative to the other parts
    source: Literal["files", "hub"] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    token_dtype: TokenDtype | None = None


@dataclass(frozen=True)
class DataConfig:
    source: Literal["stdlib", "files", "hub"] = "stdlib"
    path: str | None = None
    mix: list[MixPart] = dataclasses.field(default_factory=list)  # instead of `path`

    subset: str | None = None  # of a hub data set, as are the next three
    split: str = "train"
    eval_split: str | None = None
    revision: str | None = None

    eval_path: str | None = None
    eval_fraction: Fraction = 0.01  # held out of the training data when no other is named
    eval_max_tokens: Count = 1_000_000  # a cap on that part

    field: str | None = None  # None: input_ids, messages, prompt and completion, or text
    prompt_field: str | None = None
    completion_field: str | None = None
    text_unit: Literal["file", "paragraph", "line"] = "file"  # what a document is in a plain text file
    encoding: str = "utf-8"  # of files that have no byte-order mark
    quoting: bool | Literal["auto"] = "auto"  # whether quotes enclose CSV cells. auto: unless they look stray
    token_dtype: TokenDtype | None = None  # of token files with no header or index. None: as they look
    eos_id: Annotated[int, Ge(0), Lt(MAX_VOCAB)] | None = None  # of token files. None: the tokenizer's
    max_record_mb: Annotated[float, Gt(0), Le(2**20)] = 32
    skip_bad_rows: bool = False
    rules: Literal[1, 2] | None = None  # by which files become tokens. None: the newest, or a resumed run's

    tokenizer: str | None = None  # None: the model's own if it has one, else bytes
    chat: bool | Literal["auto"] = "auto"  # whether prompt and completion go through the chat template
    chat_template: str | None = None  # a Jinja file, or chatml. None: the tokenizer's own
    template_args: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as enable_thinking
    special_tokens: list[str] = dataclasses.field(default_factory=list)  # the embedding grows for them
    packing: Literal["concat", "fit", "none"] = "concat"
    overlong: Literal["split", "truncate", "drop"] = "split"  # a document longer than a row
    shuffle: bool = True

    streaming: bool = False
    stream_lanes: Annotated[int, Ge(1), Le(2**16)] = 16  # places read at once, shared by the ranks
    stream_block: Annotated[int, Ge(1), Le(2**30)] = 262_144  # characters a lane adds to a window
    cache_dir: str | None = None  # None: $MESHLAUNCH_CACHE, else ~/.cache/meshlaunch
    pins: list[str] = dataclasses.field(default_factory=list)  # the first start's commits of hub data sets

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
        if self.source != "stdlib" and not (self.path or self.mix or self.eval_path):
            example = "corpus.jsonl (a file, folder or glob)" if self.source == "files" else "OWNER/NAME"
            raise Unfinished(f"data={self.source} needs data.path, such as data.path={example}.", "data.path")
        if self.field and (self.prompt_field or self.completion_field):
            raise UsageError(
                "data.field names a whole document, data.prompt_field and data.completion_field "
                "its two halves; set one or the other."
            )
        hub = self.source == "hub" or any(part.source == "hub" for part in self.mix)
        if not hub and (self.subset or self.eval_split or self.revision or self.split != "train"):
            raise UsageError(
                "data.subset, data.split, data.eval_split and data.revision are for data=hub; "
                "with files, name them in data.path and data.eval_path."
            )
        if self.overlong != "split" and self.packing == "concat":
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
        self.parts()  # each is checked as it is made

    @property
    def first_rules(self) -> bool:
        """Whether to read and tokenise as version 1 did, faults and all, so that its runs can go on."""
        return self.rules == 1

    def parts(self) -> list[tuple["DataConfig", float]]:
        """The config of each training source on its own, and its weight."""
        parts = []
        for part in self.mix:
            keys = {key: value for key, value in dataclasses.asdict(part).items() if value is not None}
            weight = keys.pop("weight")
            if keys.keys() & {"field", "prompt_field", "completion_field"}:
                keys = {"field": None, "prompt_field": None, "completion_field": None, **keys}
            if part.source == "files":
                keys = {"subset": None, "split": "train", "eval_split": None, "revision": None, **keys}
            parts.append((dataclasses.replace(self, mix=[], **keys), weight))
        return parts or [(self, 1.0)]
