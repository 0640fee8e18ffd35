"""Opening the data of a run in one process: its sources, its tokenizer and its validation examples."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.common.errors import UsageError
from launcher.common.messages import counted
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.data.cache import Cache
from launcher.data.loader import PreparedSource, SourceFinder, SourceLoader
from launcher.data.order.batches import Batches, CachedSampler, SequenceSampler
from launcher.data.order.packing import SequenceFormat
from launcher.data.order.position import History, is_outdated
from launcher.data.order.splitting import Examples, Split, split_validation, stream_head
from launcher.data.order.stream import ReaderGroup, Stream, StreamSampler
from launcher.data.order.validation import OTHER_DATA, Separation, Validation, ValidationSet, all_excerpts
from launcher.data.read import sources
from launcher.data.read.sources import Stdlib
from launcher.data.read.token_files import TokenFiles
from launcher.data.sequences import TrainData, ValidationData
from launcher.data.tokenize.cached import Tokenised
from launcher.data.tokenize.documents import total_length
from launcher.data.tokenize.tokenizer import Tokenizer
from launcher.storage import upgrade

if TYPE_CHECKING:  # reading data needs no torch
    from datasets import Dataset

log = logging.getLogger(__name__)

_STDLIB_FRACTION = 0.05  # what data.eval_fraction=auto holds out of the demo's text


@dataclass(frozen=True)
class Corpus:
    """The opened data of a run, with the tokenizer and the vocabulary size that they need."""

    train: TrainData
    validation: ValidationData | None
    tokenizer: Tokenizer | None  # None for input_ids examples, unless data.tokenizer names one
    vocab_size: int
    chat: bool  # whether the examples go through the chat template, as a prompt then should
    close: Callable[[], None]
    sizes: tuple["SourceSize", ...] = ()


@dataclass(frozen=True)
class SourceSize:
    """The size of one epoch of a source that is not streamed."""

    title: str
    sequences: int
    tokens: int
    packing: str = "concat"  # never `auto`


@dataclass(frozen=True)
class _CachedPart:
    reading: PreparedSource
    validation: ValidationSet
    tokenised: Tokenised
    split: Split

    @property
    def content(self) -> str:
        return self.split.content


@dataclass(frozen=True)
class _StreamedPart:
    reading: PreparedSource
    validation: ValidationSet
    stream: Stream

    @property
    def content(self) -> str:
        return self.stream.content


_Part = _CachedPart | _StreamedPart  # a training source, with the validation examples that it gives


class DatasetBuilder:
    """Opens the sources that a config names, and splits them into training and validation data."""

    def __init__(
        self,
        config: Config,
        vocab_size: int | None,
        readers: ReaderGroup,
        dataset: "Dataset | None" = None,
        eval_dataset: "Dataset | None" = None,
    ) -> None:
        self._data = sources.naming_given(config.data, dataset, eval_dataset)
        self._config, self._vocab_size, self._readers = replace(config, data=self._data), vocab_size, readers
        named = {sources.TRAIN_NAME: dataset, sources.EVAL_NAME: eval_dataset}
        sets = {name: sources.GivenDataset(name, rows) for name, rows in named.items() if rows is not None}
        self._seq_len = self._eval_len = config.train.seq_len
        self._cache = Cache(config.data.cache_dir)
        self._finder = SourceFinder(sets, self._cache)
        self._loader = SourceLoader(self._config, vocab_size, self._cache)
        self._history, self._separation = History(), Separation()
        self._renamed: dict[str, str] = {}  # today's name of each source that the position calls otherwise
        self._is_new_run = False
        self.sizes: list[SourceSize] = []
        self.contents: dict[str, list[str]] = {"validation": [], "training": []}  # hashes of what was opened

    def corpus(self, position: dict[str, Any] | None = None) -> Corpus:
        """Open the training and validation data. `position` is the checkpoint's, on a resume."""
        new_phase, self._is_new_run = self._config.train.new_phase, not position
        if position:
            sources.check_resume(position, self._data)
            self._follow(position, new_phase)
        data = self._data
        if not self._has_training_data:
            raise UsageError(f"data={data.source} needs data.path; data.eval_path is only scored.")
        parts = [self._open_part(part, name) for name, part in self._named_parts()]
        validation = self._gather_validation([part.validation for part in parts])
        if (data.token_dtype or data.eos_id is not None) and not self._loader.maps_tokens:
            raise UsageError(
                "data.token_dtype and data.eos_id are for token files (.bin or .npy), and these data have "
                "none; set both to null."
            )

        # A run from before overlaps were removed resumes with the examples that it began with, and one
        # whose sources have changed is refused when it seeks.
        is_unchanged = all(part.content in self._history.contents for part in parts)
        if position and is_outdated(position) and not is_unchanged:
            new_phase = True  # which a correction of the tokens begins
        separates = not position or new_phase or (position["separation"] is not None and is_unchanged)
        if separates:
            parts = self._separate(parts, validation.every_set)
            validation = self._without_trained(validation)
        samplers = [self._make_sampler(part, validation.every_set if separates else []) for part in parts]
        self.contents["training"] += [sampler.content for sampler in samplers]
        tokenizer = self._loader.used_tokenizer
        if position and upgrade.keeps_unlabelled_parts(position):
            pruned = [
                sampler.content
                for sampler in samplers
                if isinstance(sampler, CachedSampler) and sampler.is_pruned
            ]
            self._renamed |= {content: f"{content}/unpruned" for content in pruned}
        separation = self._separation.to_json() if separates else None
        batches = Batches(self._config, samplers, tokenizer, separation, self._renamed)
        _report_cuts(validation, "train.seq_len")
        facts = tokenizer, self._loader.needed_vocab, self._loader.is_chat
        return Corpus(batches, validation or None, *facts, batches.close, tuple(self.sizes))

    def validation(self, position: dict[str, Any] | None = None, max_length: int | None = None) -> Validation:
        """Open the validation data alone.

        With a `max_length`, the sequences are as long as the longest example needs, up to that.
        """
        self._eval_len, shortest = max_length or self._seq_len, self._seq_len
        if not position:  # no run has fixed how data.path is cut and split
            self._seq_len = self._eval_len
        else:
            sources.check_evaluation(position, self._data)
            self._follow(position, new_phase=False)
        parts = self._named_parts() if self._has_training_data else []
        if self._data.eval_path and not any(name for name, _ in parts):
            parts = []
        validation = self._without_trained(
            self._gather_validation([self._validation_of(*part) for part in parts])
        )
        if not validation.parts:
            raise UsageError("These data have no validation split; name one with data.eval_path.")
        if validation.packing == "concat" and not position:  # there is no training to be comparable with
            validation = replace(validation, packing="in order")
        if max_length:
            longest = max((int(one.lengths.max()) for one in validation.whole_sets), default=0)
            validation = replace(validation, seq_len=min(max(longest, shortest), max_length))
        _report_cuts(validation, "eval.max_length" if max_length else "train.seq_len")
        return validation

    @property
    def _has_training_data(self) -> bool:
        return self._data.source == "stdlib" or bool(self._data.path or self._data.mix)

    def _named_parts(self) -> list[tuple[str | None, DataConfig]]:
        names = [part.name for part in self._data.mix] or [None]
        return [(name, part) for name, (part, _) in zip(names, self._data.parts(), strict=True)]

    def _follow(self, position: dict[str, Any], new_phase: bool) -> None:
        """Take over the validation splits of the run that stored `position`."""
        self._history = History.of(position, new_phase)
        if position["separation"] is not None:
            self._separation = Separation.from_json(position["separation"])

    def _validation_of(self, name: str | None, data: DataConfig) -> ValidationSet:
        if data.eval_split and not data.eval_path:
            return self._named_set(data)
        return self._open_part(data, name).validation

    def _open_part(self, data: DataConfig, name: str | None) -> _Part:
        source = self._finder.training(data, self._data)
        if name and data.eval_path:  # it needs a part of its own to be scored on
            data = replace(data, eval_path=None, eval_split=None)
        if data.eval_path or data.eval_split:
            data = replace(data, eval_fraction=0)
        elif isinstance(source, Stdlib) and data.eval_fraction == "auto":
            data = replace(data, eval_fraction=_STDLIB_FRACTION)
        reading = self._loader.prepare(source, data, self._seq_len)
        if self._is_new_run:
            self._loader.check_end_token()
        # Token files need no tokenising, so there is nothing to stream.
        is_streamed = data.streaming and reading.encoder
        part = self._open_stream(reading) if is_streamed else self._open_cached(reading)
        if data.eval_split and not data.eval_path:
            return replace(part, validation=self._named_set(data))
        return part

    def _open_cached(self, reading: PreparedSource) -> _CachedPart:
        tokenised = self._loader.tokenise(reading)
        examples = Examples(tokenised.documents, tokenised.content, self._cache)
        is_whole_files = len(reading.whole_text_files) == len(reading.files) > 0

        def divide(keys: DataConfig) -> Split:
            split = split_validation(
                examples, keys, has_prompts=reading.has_prompts, is_whole_files=is_whole_files
            )
            return self._separation.as_recorded(split)

        data = self._history.original_split(reading.title, reading.data, lambda keys: divide(keys).content)
        split = divide(data)
        validation = ValidationSet(
            f"the validation split of {reading.source.name}",
            split.validation_documents(),
            reading.has_prompts,
            lambda: examples.excerpts(split.validation),
            is_default=data.eval_fraction == "auto",
        )
        return _CachedPart(replace(reading, data=data), validation, tokenised, split)

    def _open_stream(self, reading: PreparedSource) -> _StreamedPart:
        source, encoder = reading.source, reading.encoder
        assert encoder and not isinstance(source, TokenFiles)

        def divide(keys: DataConfig) -> Stream:
            stream = Stream(source, encoder, keys, stream_head(source, encoder, keys, self._cache))
            if self._history.contents:
                self._recognise(stream, reading)
            return stream

        stream = divide(
            self._history.original_split(reading.title, reading.data, lambda keys: divide(keys).content)
        )
        head = stream.head
        head.stats.check_vocabulary(self._vocab_size)
        validation = ValidationSet(
            f"the validation split of {source.name}",
            head.documents,
            reading.has_prompts,
            Examples(head.documents).excerpts,
            is_default=stream.config.eval_fraction == "auto",
        )
        return _StreamedPart(replace(reading, data=stream.config), validation, stream)

    def _recognise(self, stream: Stream, reading: PreparedSource) -> None:
        """Record the stream's old name, if the run knows it by one that an earlier release gave it."""
        facts = self._loader.source_facts(reading)
        names = upgrade.released_stream_names(facts, stream.source.shards, stream.head.start)
        for name in names.intersection(self._history.contents):
            self._renamed[name] = stream.content
            self._history = replace(self._history, contents={*self._history.contents, stream.content})

    def _named_set(self, data: DataConfig) -> ValidationSet:
        """Open data.eval_path or data.eval_split, which is cached even beside a stream."""
        reading = self._loader.prepare(self._finder.validation(data), data, self._eval_len)
        tokenised = self._loader.tokenise(reading)
        documents, content = tokenised.documents, tokenised.content
        self.contents["validation"].append(content)
        title = f"the validation data {reading.source.name}"
        examples = Examples(documents, content, self._cache)
        return ValidationSet(title, documents, reading.has_prompts, examples.excerpts, content, reading.files)

    def _gather_validation(self, parts: list[ValidationSet]) -> Validation:
        """Gather all validation sets. `parts` are those of the training sources, if any were opened."""
        named = {name: part for (name, _), part in zip(self._named_parts(), parts, strict=False) if name}
        if self._data.eval_path:
            parts = [self._named_set(self._data)]
        sets = {name: self._named_set(data) for name, data in self._data.named_sets().items()}
        for name in [name for name, part in named.items() if not part]:
            log.warning("%s has no validation split, so it has no eval_loss; see data.eval_fraction.", name)
        named = {name: part for name, part in (named | sets).items() if part}
        counted_once = {part.content: part for part in [part for part in parts if part] or sets.values()}
        tokenizer = self._loader.used_tokenizer if counted_once else None
        packing = self._data.packing if self._data.packing in ("none", "concat") else "in order"
        token_bytes = tokenizer.token_bytes() if tokenizer else None
        return Validation(
            list(counted_once.values()), self._seq_len, packing, self._cache, named, token_bytes
        )

    def _separate(self, parts: list[_Part], sets: list[ValidationSet]) -> list[_Part]:
        """Remove the validation examples from new sources, and record those that were trained on already."""
        separation, known = self._separation, self._history.contents
        begun = [part for part in parts if part.content in known]
        splits = [part.split for part in begun if isinstance(part, _CachedPart)]
        kept = [part.validation for part in begun if not part.validation.named_content]
        for one in sets:
            if known and one.content not in separation.checked and one not in kept:
                separation.check_new_set(one, splits, self._seq_len)
        separation.checked = [one.content for one in sets]
        sets = [one.without(separation.unscored) for one in sets]

        streams = [part for part in parts if isinstance(part, _StreamedPart)]
        _check_streams(streams, sets)
        for stream in streams:
            separation.add_streamed(stream.reading.files)
        separated: list[_Part] = []
        for part in parts:
            if isinstance(part, _CachedPart):
                reading, is_new = part.reading, part.content not in known
                if is_new:
                    part = replace(part, split=separation.remove_copies(reading.title, part.split, sets))
                if is_new or self._config.train.new_phase:
                    separation.add_trained(part.split, self._seq_len if reading.has_prompts else None)
            separated.append(part)
        return separated

    def _without_trained(self, validation: Validation) -> Validation:
        """Remove from the validation sets the examples that the run had trained on before them."""
        separation = self._separation
        left = {
            one: one.without(separation.unscored) if one.content in separation.checked else one
            for one in validation.every_set
        }
        named = {name: left[one] for name, one in validation.named.items() if left[one]}
        return replace(validation, parts=[left[one] for one in validation.parts if left[one]], named=named)

    def _make_sampler(self, part: _Part, sets: list[ValidationSet]) -> SequenceSampler:
        reading, data = part.reading, part.reading.data
        form = SequenceFormat(self._seq_len, data.packing)
        if data.packing == "concat" and reading.has_prompts:
            log.warning("data.packing=concat cuts answers off from their prompts; data.packing=auto does not")
        if isinstance(part, _StreamedPart):
            excerpts = all_excerpts(sets)
            lists_a_file_twice = len({file.resolve() for file in reading.files}) < len(reading.files)
            if not (part.validation.named_content or lists_a_file_twice):  # it passes over its own head
                excerpts = excerpts[~np.isin(excerpts[:, 0], part.validation.excerpts[:, 0])]
            _announce(part, f"a stream of {part.stream.source.shards:,} shards")
            vocab_size = self._loader.stream_vocab(part.stream.encoder)
            return StreamSampler(part.stream, self._readers, form, vocab_size, excerpts)
        self._report_split_examples(part)
        packer = part.split.packer()
        sampler = CachedSampler(packer, form, part.content, part.tokenised.open_trace, data.repack)
        tokens = len(part.tokenised.documents) - total_length(part.split.untrained)
        self.sizes.append(SourceSize(reading.title, sampler.epoch_size, tokens, data.packing))
        if part.tokenised.documents.are_prompts:
            _announce(part, counted(sampler.epoch_size, "prompt"))
        else:
            _announce(part, f"{tokens:,} tokens in {counted(sampler.epoch_size, 'sequence')}")
        return sampler

    def _report_split_examples(self, part: _CachedPart) -> None:
        reading, documents = part.reading, part.tokenised.documents
        if reading.data.packing == "concat":
            return
        key = [part.tokenised.content, self._seq_len]
        count = self._cache.value("overlong", key, lambda: documents.count_longer(self._seq_len))
        if count:
            fate = f"longer than train.seq_len={self._seq_len}, split over sequences (see data.overlong)"
            if reading.has_prompts:
                fate += "; the parts that have no label are dropped"
            level = logging.WARNING if reading.has_prompts else logging.INFO
            log.log(level, "%s: %s %s", reading.source.name, counted(count, "document"), fate)


def _check_streams(streams: list[_StreamedPart], sets: list[ValidationSet]) -> None:
    """Refuse the overlaps that a stream cannot remove as it reads."""
    for part in streams:
        files = {file.resolve() for file in part.reading.files}
        for one in sets:
            if files and files <= {file.resolve() for file in one.files}:
                raise UsageError(
                    f"Every training file of {part.reading.title} is in {one.title}. {OTHER_DATA}"
                )
    for first, second in combinations(streams, 2):
        texts = [{file.resolve() for file in part.reading.whole_text_files} for part in (first, second)]
        holds_out = any(part.validation and not part.validation.named_content for part in (first, second))
        if holds_out and first.content != second.content and texts[0] & texts[1]:
            raise UsageError(
                f"{min(texts[0] & texts[1])} is in two streamed parts of data.mix, so what one holds out the "
                "other would train on. List it once, or name validation data with data.eval_path."
            )


def _announce(part: _Part, size: str) -> None:
    if part.validation.documents.are_prompts:
        size += f", and {len(part.validation):,} for validation"
    elif part.validation:
        size += f", and {len(part.validation.documents):,} validation tokens"
    elif part.validation.is_default:
        size += ", which is too little to hold any out"
    log.info("%s: %s", part.reading.title, size)


def _report_cuts(validation: Validation, key: str) -> None:
    """Log how many validation examples are longer than a sequence. `key` is what sets that length."""
    length = validation.seq_len
    for one in validation.whole_sets:
        count = one.documents.count_longer(length)
        if count and one.has_prompts:
            examples = counted(count, "example")
            log.warning("In %s, %s will be scored only up to %s=%d", one.title, examples, key, length)
        elif count and key == "eval.max_length":
            texts = counted(count, "text")
            log.info("In %s, %s will be scored in windows of %s=%d", one.title, texts, key, length)
