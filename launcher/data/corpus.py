"""Opening the data of a run: its sources, its tokenizer, and the part that is held out."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.config.types import MAX_VOCAB
from launcher.data.cache import Cache
from launcher.data.encode.encoder import Encoder, make_encoder
from launcher.data.encode.tokenizer import Tokenizer, open_tokenizer
from launcher.data.order.batches import Batches, Feed, HeldOut, rules_of
from launcher.data.order.cached import CachedFeed, Tokenised, held_out_start, tokenise
from launcher.data.order.head import stream_head
from launcher.data.order.mapped import EndToken, map_tokens
from launcher.data.order.packing import Packed, pack, pack_cached
from launcher.data.order.readers import GroupLink, ReaderGroup
from launcher.data.order.stream import StreamedFeed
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

    from launcher.parallel.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")
Opened = tuple[Feed, Packed]  # a source's training rows, and its held-out rows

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


def open_corpus(
    config: Config,
    world: "World",
    vocab_size: int | None,
    dataset: "Dataset | None" = None,
    eval_dataset: "Dataset | None" = None,
    position: dict[str, Any] | None = None,
) -> Corpus:
    """`vocab_size` is the model's, if it has one. `position` is the checkpoint's, on a resume. Collective."""
    readers = _readers(config.data, world)
    opener = world.together(lambda: Opener(config, vocab_size, readers, dataset, eval_dataset))
    return _on_every_rank(world, opener, lambda: opener.corpus(position))


def open_held_out(
    config: Config,
    world: "World",
    vocab_size: int | None,
    dataset: "Dataset | None" = None,
    eval_dataset: "Dataset | None" = None,
    position: dict[str, Any] | None = None,
) -> EvalRows:
    """The held-out rows alone, which need no training data when they are named. Collective."""
    opener = world.together(lambda: Opener(config, vocab_size, ReaderGroup(), dataset, eval_dataset))
    return _on_every_rank(world, opener, lambda: opener.held_out(position))


def _on_every_rank(world: "World", opener: "Opener", work: Callable[[], T]) -> T:
    """The first rank of each node fills the cache and asks the servers, and the others find it done."""
    done: list[T] = []

    def take_turn(is_mine: bool) -> None:
        if is_mine:
            done.append(work())

    leads = world.rank % world.per_node == 0
    world.together(lambda: take_turn(leads))
    world.together(lambda: take_turn(not leads))
    # Each node may have its own copy of the files, and each rank has its own Dataset.
    first = world.on_main(lambda: opener.contents)

    def compare() -> None:
        for part, mine in opener.contents.items():
            if mine != first[part]:
                raise UsageError(
                    f"Rank {world.rank} reads other {part} data than rank 0. Give every node the same files "
                    "and the same tokenizer, and shuffle or split a Dataset with a fixed seed."
                )

    world.together(compare)
    return done[0]


def _readers(data: DataConfig, world: "World") -> ReaderGroup:
    if not data.streaming or world.size == 1:
        return ReaderGroup()
    link = GroupLink(world.new_host_group())  # the loader's thread does the exchange
    return ReaderGroup(world.rank, world.size, world.per_node, link)


class Opener:
    """Does the opening in one process."""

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
        self.sizes: list[SourceSize] = []
        self.contents: dict[str, list[str]] = {"training": [], "held-out": []}  # hashes of what was opened

    def corpus(self, position: dict[str, Any] | None = None) -> Corpus:
        if position:
            given.check_resume(position, self._data)
            self._follow_rules_of(position)
        data = self._data
        if data.source != "stdlib" and not (data.path or data.mix):
            raise UsageError(f"data={data.source} needs data.path; data.eval_path is only scored.")
        opened = [self._open_part(part, number) for number, (part, _) in enumerate(data.parts())]
        chat = any(encoder.chat for encoder in self._encoders)
        parts = [held_out for _, held_out in opened]
        if data.eval_path:
            parts = [self._named_held_out(data)]
        if (data.token_dtype or data.eos_id is not None) and not self._maps_tokens:
            raise UsageError(
                "data.token_dtype and data.eos_id are for token files (.bin or .npy), and these data have "
                "none; set both to null."
            )
        held_out = HeldOut([part for part in parts if part], self._seq_len)

        is_text = any(encoder.format.kind != "ids" for encoder in self._encoders)
        tokenizer = self._tokenizer if is_text or data.tokenizer else None
        batches = Batches(self._config, [feed for feed, _ in opened], tokenizer)
        vocab_size = self._needed_vocab(tokenizer)
        return Corpus(
            batches, held_out or None, tokenizer, vocab_size, chat, batches.close, tuple(self.sizes)
        )

    def held_out(self, position: dict[str, Any] | None = None) -> EvalRows:
        if position:
            given.check_evaluation(position, self._data)
            self._follow_rules_of(position)
        if self._data.eval_path:
            return HeldOut([self._named_held_out(self._data)], self._seq_len)
        corpus = self.corpus()
        corpus.close()
        if corpus.held_out is None:
            raise UsageError("These data have no held-out part; name one with data.eval_path.")
        return corpus.held_out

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

    def _open_part(self, data: DataConfig, number: int) -> Opened:
        source = self._finder.training(data, self._data)
        key = f"{self._config.seed}/{number}" if data.shuffle else None
        if data.eval_path or data.eval_split:
            data = replace(data, eval_fraction=0)
        if isinstance(source, TokenFiles):  # they need no tokenising, so there is nothing to stream
            feed, held_out = self._cached(f"{source.name} (token ids)", self._map(source, data), data, key)
        else:
            feed, held_out = self._open_records(source, data, key)
        self.contents["training"].append(feed.content)
        if data.eval_split and not data.eval_path:
            held_out = self._named_held_out(data)
        return feed, held_out

    def _open_records(self, source: Source, data: DataConfig, key: str | None) -> Opened:
        encoder = self._encoder(source, data)
        if data.packing == "concat" and encoder.format.kind in ("messages", "pair"):
            log.warning("data.packing=concat cuts answers off from their prompts; data.packing=fit does not")
        if data.streaming:
            return self._stream(source, encoder, data, key)
        return self._cached(_title(source, encoder), self._tokenise(source, encoder, data), data, key)

    def _cached(self, title: str, tokenised: Tokenised, data: DataConfig, key: str | None) -> Opened:
        documents, content = tokenised.documents, tokenised.content
        cut = held_out_start(documents, data)
        train = pack_cached(
            documents.head(cut),
            self._seq_len,
            data.packing,
            self._cache,
            [content, cut],
            not data.first_rules,
        )
        held_out = pack(documents.tail(cut), self._seq_len, data.packing)
        self.sizes.append(SourceSize(title, len(train), cut))
        _announce(title, f"{cut:,} tokens in {len(train):,} rows", held_out)
        return CachedFeed(replace(train, open_trace=tokenised.open_trace), f"{content}/{cut}", key), held_out

    def _stream(self, source: Source, encoder: Encoder, data: DataConfig, key: str | None) -> Opened:
        documents, tally, start = stream_head(source, encoder, data, self._cache)
        held_out = pack(documents, self._seq_len, data.packing)
        tally.check_vocabulary(self._vocab_size)
        _announce(_title(source, encoder), f"a stream of {source.shards:,} shards", held_out)
        vocab_size = self._vocab_size
        if vocab_size is None and encoder.format.kind == "ids":
            if not data.tokenizer:
                raise UsageError("The largest id of a stream is not known ahead; set model.vocab_size.")
            vocab_size = self._tokenizer.vocab_size
        feed = StreamedFeed(source, encoder, data, self._readers, start, key, self._seq_len, vocab_size)
        return feed, held_out

    def _named_held_out(self, data: DataConfig) -> Packed:
        """data.eval_path or data.eval_split, which is cached even beside a stream."""
        source = self._finder.held_out(data)
        if isinstance(source, TokenFiles):
            tokenised = self._map(source, data)
        else:
            tokenised = self._tokenise(source, self._encoder(source, data), data)
        documents, content = tokenised.documents, tokenised.content
        self.contents["held-out"].append(content)
        return pack_cached(documents, self._seq_len, data.packing, self._cache, [content, len(documents)])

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
