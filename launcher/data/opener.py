"""Opening the data of a run in one process: its sources, its tokenizer, and the part that is held out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.config.types import MAX_VOCAB
from launcher.data.cache import Cache
from launcher.data.encode.encoder import Encoder, make_encoder
from launcher.data.encode.tokenizer import Tokenizer, open_tokenizer
from launcher.data.order.batches import Batches, Feed
from launcher.data.order.cached import CachedFeed, Tokenised, tokenise
from launcher.data.order.head import stream_head
from launcher.data.order.held_out import HeldOut, ValidationPart, hold_out, validation_part
from launcher.data.order.mapped import EndToken, map_tokens
from launcher.data.order.packing import Packed, pack, pack_cached
from launcher.data.order.position import History, rules_of
from launcher.data.order.readers import ReaderGroup
from launcher.data.order.rest import Packer, RowForm
from launcher.data.order.stream import StreamedFeed, stream_content
from launcher.data.read import given
from launcher.data.read.finder import SourceFinder
from launcher.data.read.records import RecordFormat
from launcher.data.read.sources import Source, format_of_rows
from launcher.data.read.token_files import TokenFiles
from launcher.data.rows import EvalRows, TrainRows
from launcher.errors import UsageError
from launcher.messages import counted

if TYPE_CHECKING:  # reading data needs no torch
    from datasets import Dataset

log = logging.getLogger(__name__)

Opened = tuple[Feed, ValidationPart]  # a source's training rows, and its held-out rows

_VOCAB_MULTIPLE = 64  # for a vocabulary guessed from ids: matrix kernels and tensor parallelism like it


@dataclass(frozen=True)
class Corpus:
    train: TrainRows
    held_out: EvalRows | None
    tokenizer: Tokenizer | None  # None for input_ids rows, unless data.tokenizer names one
    vocab_size: int
    chat: bool  # whether the rows go through the chat template, as a prompt then should
    close: Callable[[], None]
    sizes: tuple["SourceSize", ...] = ()


@dataclass(frozen=True)
class SourceSize:
    """An epoch of a source that is not streamed."""

    title: str
    rows: int
    tokens: int


class Opener:
    def __init__(
        self,
        config: Config,
        vocab_size: int | None,
        readers: ReaderGroup,
        dataset: "Dataset | None" = None,
        eval_dataset: "Dataset | None" = None,
    ) -> None:
        self._data = given.naming_given(config.data, dataset, eval_dataset)
        self._config, self._vocab_size, self._readers = replace(config, data=self._data), vocab_size, readers
        named = {given.TRAIN_NAME: dataset, given.EVAL_NAME: eval_dataset}
        sets = {name: given.GivenDataset(name, rows) for name, rows in named.items() if rows is not None}
        self._seq_len = config.train.seq_len
        self._cache = Cache(config.data.cache_dir)
        self._finder = SourceFinder(sets, self._cache)
        self._encoders: list[Encoder] = []
        self._top_id = 0
        self._maps_tokens = False
        self._history = History()
        self.sizes: list[SourceSize] = []
        self.contents: dict[str, list[str]] = {"training": [], "held-out": []}  # hashes of what was opened

    def corpus(self, position: dict[str, Any] | None = None) -> Corpus:
        if position:
            given.check_resume(position, self._data)
            self._history = History.of(position, self._config.train.new_phase)
            self._follow_rules_of(position)
        data = self._data
        if data.source != "stdlib" and not (data.path or data.mix):
            raise UsageError(f"data={data.source} needs data.path; data.eval_path is only scored.")
        names = [part.name for part in data.mix] or [None]
        opened = [self._open_part(part, name) for (part, _), name in zip(data.parts(), names, strict=True)]
        chat = any(encoder.chat for encoder in self._encoders)
        parts = [held_out for _, held_out in opened]
        held_out = self._held_out(
            parts, {name: part for name, part in zip(names, parts, strict=True) if name}
        )
        if (data.token_dtype or data.eos_id is not None) and not self._maps_tokens:
            raise UsageError(
                "data.token_dtype and data.eos_id are for token files (.bin or .npy), and these data have "
                "none; set both to null."
            )

        tokenizer = self._used_tokenizer()
        batches = Batches(self._config, [feed for feed, _ in opened], tokenizer)
        vocab_size = self._needed_vocab(tokenizer)
        return Corpus(
            batches, held_out or None, tokenizer, vocab_size, chat, batches.close, tuple(self.sizes)
        )

    def held_out(self, position: dict[str, Any] | None = None) -> EvalRows:
        if position:
            given.check_evaluation(position, self._data)
            self._history = History.of(position, new_phase=False)
            self._follow_rules_of(position)
        data = self._data
        needs_training_data = any(part.name for part in data.mix) or not data.eval_path
        if not needs_training_data or (data.source != "stdlib" and not (data.path or data.mix)):
            return self._held_out([], {})
        corpus = self.corpus()
        corpus.close()
        if corpus.held_out is None:
            raise UsageError("These data have no held-out part; name one with data.eval_path.")
        return corpus.held_out

    def _held_out(self, parts: list[ValidationPart], named: dict[str, ValidationPart]) -> HeldOut:
        """`parts` are those of the training sources."""
        if self._data.eval_path:
            parts = [self._named_held_out(self._data)]
        sets = {name: self._named_held_out(data) for name, data in self._data.named_sets().items()}
        for name in [name for name, part in named.items() if not part]:
            log.warning("Nothing of %s is held out, so it has no eval_loss; see data.eval_fraction.", name)
        named = {name: part for name, part in (named | sets).items() if part}
        parts = [part for part in parts if part] or list(sets.values())
        tokenizer = self._used_tokenizer() if parts else None
        return HeldOut(parts, self._seq_len, named, tokenizer.token_bytes() if tokenizer else None)

    def _used_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer, or None if all data are token ids and the config names none."""
        is_text = any(encoder.format.kind != "ids" for encoder in self._encoders)
        return self._tokenizer if is_text or self._data.tokenizer else None

    def _follow_rules_of(self, position: dict[str, Any]) -> None:
        if self._data.rules is None:
            self._data = replace(self._data, rules=rules_of(position))
            self._config = replace(self._config, data=self._data)
        if self._data.first_rules and self._data.source != "stdlib":
            log.warning(
                "This run began by the old data rules (data.rules=1) and goes on by them, with the same "
                "tokens and labels. The new rules correct masks, rows and splits; for those, start a new run "
                "from its weights with train.init_from."
            )

    def _open_part(self, data: DataConfig, name: str | None) -> Opened:
        source = self._finder.training(data, self._data)
        if name and data.eval_path:  # it needs a part of its own to be scored on
            data = replace(data, eval_path=None, eval_split=None)
        if data.eval_path or data.eval_split:
            data = replace(data, eval_fraction=0)
        if isinstance(source, TokenFiles):  # they need no tokenising, so there is nothing to stream
            feed, held_out = self._cached(f"{source.name} (token ids)", self._map(source, data), data)
        else:
            feed, held_out = self._open_records(source, data)
        self.contents["training"].append(feed.content)
        if data.eval_split and not data.eval_path:
            held_out = self._named_held_out(data)
        return feed, held_out

    def _open_records(self, source: Source, data: DataConfig) -> Opened:
        encoder = self._encoder(source, data)
        if data.packing == "concat" and encoder.format.kind in ("messages", "pair"):
            log.warning("data.packing=concat cuts answers off from their prompts; data.packing=fit does not")
        if data.streaming:
            return self._stream(source, encoder, data)
        return self._cached(_title(source, encoder), self._tokenise(source, encoder, data), data)

    def _cached(self, title: str, tokenised: Tokenised, data: DataConfig) -> Opened:
        divide = partial(hold_out, tokenised.documents, tokenised.content)
        split = divide(self._history.as_begun(title, data, lambda keys: divide(keys).content))
        packer = Packer(split.documents, not data.first_rules, self._cache, split.identity, split.part)
        form, tokens = RowForm(self._seq_len, data.packing), len(tokenised.documents) - len(split.held_out)
        feed = CachedFeed(packer, form, split.content, tokenised.open_trace, data.repack)
        held_out = validation_part(pack(split.held_out, *form))
        self.sizes.append(SourceSize(title, feed.rows, tokens))
        _announce(title, f"{tokens:,} tokens in {feed.rows:,} rows", held_out)
        return feed, held_out

    def _stream(self, source: Source, encoder: Encoder, data: DataConfig) -> Opened:
        def content(keys: DataConfig) -> str:
            return stream_content(source, encoder, keys, stream_head(source, encoder, keys, self._cache)[2])

        data = self._history.as_begun(_title(source, encoder), data, content)
        documents, tally, start = stream_head(source, encoder, data, self._cache)
        held_out = validation_part(pack(documents, self._seq_len, data.packing))
        tally.check_vocabulary(self._vocab_size)
        _announce(_title(source, encoder), f"a stream of {source.shards:,} shards", held_out)
        vocab_size = self._vocab_size
        if vocab_size is None and encoder.format.kind == "ids":
            if not data.tokenizer:
                raise UsageError("The largest id of a stream is not known ahead; set model.vocab_size.")
            vocab_size = self._tokenizer.vocab_size
        feed = StreamedFeed(source, encoder, data, self._readers, start, self._seq_len, vocab_size)
        return feed, held_out

    def _named_held_out(self, data: DataConfig) -> ValidationPart:
        """data.eval_path or data.eval_split, which is cached even beside a stream."""
        source = self._finder.held_out(data)
        if isinstance(source, TokenFiles):
            tokenised = self._map(source, data)
        else:
            tokenised = self._tokenise(source, self._encoder(source, data), data)
        documents, content = tokenised.documents, tokenised.content
        self.contents["held-out"].append(content)
        packed = pack_cached(documents, self._seq_len, data.packing, self._cache, [content, len(documents)])
        return validation_part(packed, content)

    def _encoder(self, source: Source, data: DataConfig) -> Encoder:
        key = [source.identity, data.field, data.prompt_field, data.completion_field]
        if pairs := self._config.objective.name == "dpo":
            key.append("pairs")
        detected = self._cache.value("layouts", key, lambda: vars(format_of_rows(source, data, pairs)))
        record_format = RecordFormat(**detected)
        tokenizer = None if record_format.kind == "ids" else self._tokenizer
        self._encoders.append(make_encoder(record_format, tokenizer, data, self._seq_len))
        return self._encoders[-1]

    def _tokenise(self, source: Source, encoder: Encoder, data: DataConfig) -> Tokenised:
        return self._checked(source.name, tokenise(source, encoder, data, self._cache), data)

    def _map(self, source: TokenFiles, data: DataConfig) -> Tokenised:
        if self._config.objective.name == "dpo":
            raise UsageError(
                f"{source.name} holds token ids; objective=dpo needs 'chosen' and 'rejected' rows."
            )
        self._maps_tokens = True
        mapped = map_tokens(source, self._end_token, data, self._seq_len, self._cache)
        return self._checked(source.name, mapped, data)

    def _end_token(self) -> EndToken:
        data, model = self._data, self._config.model.path
        if data.eos_id is not None:
            return EndToken(data.eos_id)
        try:
            return EndToken(self._tokenizer.eos_id, is_default=not (data.tokenizer or model))
        except UsageError:
            if data.tokenizer or not Path(model or "").is_dir():
                raise
            return EndToken(None)  # a model's folder need not hold a tokenizer

    def _checked(self, name: str, tokenised: Tokenised, data: DataConfig) -> Tokenised:
        documents, content, tally = tokenised.documents, tokenised.content, tokenised.tally
        if tally.top_id >= MAX_VOCAB:
            raise UsageError(
                f"{tally.top_place}: the token id {tally.top_id} is beyond the limit of a vocabulary, "
                f"{MAX_VOCAB:,}. Check how the ids were written."
            )
        tally.check_vocabulary(self._vocab_size)
        self._top_id = max(self._top_id, tally.top_id)
        if data.packing != "concat":
            key = [content, self._seq_len]
            if count := self._cache.value("overlong", key, lambda: documents.count_longer(self._seq_len)):
                fate = f"longer than train.seq_len={self._seq_len}, split over rows (see data.overlong)"
                if documents.labels is not None and not data.first_rules:
                    fate += "; the parts that have no label are dropped"
                log.warning("%s: %s %s", name, counted(count, "document"), fate)
        return tokenised

    def _needed_vocab(self, tokenizer: Tokenizer | None) -> int:
        if tokenizer and self._top_id < tokenizer.vocab_size:
            return min(tokenizer.vocab_size, self._vocab_size or tokenizer.vocab_size)
        return self._vocab_size or (self._top_id // _VOCAB_MULTIPLE + 1) * _VOCAB_MULTIPLE

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return open_tokenizer(self._config)


def _title(source: Source, encoder: Encoder) -> str:
    return f"{source.name} ({', '.join(encoder.format.fields)})"


def _announce(title: str, size: str, held_out: Packed) -> None:
    if held_out:
        size += f", and {len(held_out.documents):,} tokens held out"
    log.info("%s: %s", title, size)
