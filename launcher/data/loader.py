"""Finding the sources that a config names, detecting their kind of example, and tokenising them."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from launcher.common import progress
from launcher.common.errors import UsageError
from launcher.config.data import DataConfig
from launcher.config.schema import Config
from launcher.config.types import MAX_VOCAB
from launcher.data.cache import Cache
from launcher.data.read.formats import format_of, holds_tokens
from launcher.data.read.hub import Hub
from launcher.data.read.listing import find_splits, list_files, visible_files
from launcher.data.read.records import RecordFormat
from launcher.data.read.sources import Files, Source, Stdlib, detect_source_format, hash_files, read_all
from launcher.data.read.token_files import TokenFiles, download
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.cached import Tokenised, probe_stream, tokenise, tokens_key
from launcher.data.tokenize.encoder import Encoder
from launcher.data.tokenize.mapped import EndToken, map_tokens
from launcher.data.tokenize.preferences import PreferenceEncoder
from launcher.data.tokenize.prompts import PromptEncoder, detect_prompts
from launcher.data.tokenize.tokenizer import Tokenizer, open_tokenizer, tokenizer_name
from launcher.storage.remote import is_url
from launcher.storage.upgrade import TOKENISATION_VERSION, SourceFacts, released_token_key

_VOCAB_MULTIPLE = 64  # for a vocabulary guessed from ids: matmul kernels and tensor parallelism like it
_RECORDS_PROBED = 256  # of input_ids, for a label mask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedSource:
    """A source with its encoder and its settings, in which `packing` and `overlong` are no longer `auto`."""

    source: Source | TokenFiles
    data: DataConfig
    seq_len: int
    encoder: Encoder | None = None  # token files need none
    has_prompts: bool = False

    @property
    def title(self) -> str:
        fields = ", ".join(self.encoder.format.fields) if self.encoder else "token ids"
        return f"{self.source.name} ({fields})"

    @property
    def files(self) -> list[Path]:
        if isinstance(self.source, TokenFiles):
            return list(self.source.paths)
        return list(self.source.files) if isinstance(self.source, Files) else []

    @property
    def whole_text_files(self) -> list[Path]:
        """The files that are one document each."""
        return [file for file in self.files if format_of(file) == "text" and self.data.text_unit == "file"]


class SourceLoader:
    """Tokenises the sources of one run, and finds the tokenizer and the vocabulary size that they need."""

    def __init__(self, config: Config, vocab_size: int | None, cache: Cache) -> None:
        self._config, self._vocab_size, self._cache = config, vocab_size, cache
        self._encoders: list[Encoder] = []
        self._top_id = 0
        self.maps_tokens = False

    @property
    def is_chat(self) -> bool:
        return any(encoder.chat for encoder in self._encoders)

    @property
    def used_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or None if all data are token ids and the config names none."""
        is_text = any(encoder.format.kind != "ids" for encoder in self._encoders)
        return self._tokenizer if is_text or self._config.data.tokenizer else None

    @property
    def needed_vocab(self) -> int:
        tokenizer = self.used_tokenizer
        if tokenizer and self._top_id < tokenizer.vocab_size:
            return min(tokenizer.vocab_size, self._vocab_size or tokenizer.vocab_size)
        return self._vocab_size or (self._top_id // _VOCAB_MULTIPLE + 1) * _VOCAB_MULTIPLE

    def prepare(self, source: Source | TokenFiles, data: DataConfig, seq_len: int) -> PreparedSource:
        """Detect a source's kind of example from its first records, and choose its encoder."""
        if isinstance(source, TokenFiles):
            return PreparedSource(source, data.for_examples(has_prompts=False), seq_len)
        fields = [data.field, data.prompt_field, data.completion_field, data.columns, data.ignore_columns]
        key = [TOKENISATION_VERSION, source.identity, *fields]
        if self._config.objective.samples_rollouts:
            return self._prepare_prompts(source, data, seq_len, key)
        pairs = self._config.objective.kind.examples == "pairs"
        if pairs:
            key.append("pairs")
        detected = self._cache.value("layouts", key, lambda: vars(detect_source_format(source, data, pairs)))
        record_format = RecordFormat(**detected)
        columns = self._config.objective.columns
        tokenizer, has_prompts = None, record_format.kind != "text"
        if record_format.kind == "ids":
            probe = make_encoder(record_format, None, replace(data, overlong="split"), seq_len, columns)
            has_prompts = self._cache.value(
                "layouts", [*key, "masks", columns], lambda: _has_masks(source, probe)
            )
        else:
            tokenizer = self._tokenizer
        data = data.for_examples(has_prompts=has_prompts)
        encoder = make_encoder(record_format, tokenizer, data, seq_len, columns)
        return self._register(PreparedSource(source, data, seq_len, encoder, has_prompts))

    def tokenise(self, reading: PreparedSource) -> Tokenised:
        """Return all tokens of a source, from the cache or from its token files."""
        if isinstance(reading.source, TokenFiles):
            tokenised = self._map(reading.source, reading)
        else:
            assert reading.encoder
            find_key = partial(self._released_key, reading)
            tokenised = tokenise(reading.source, reading.encoder, reading.data, self._cache, find_key)
        stats = tokenised.stats
        if stats.top_id >= MAX_VOCAB:
            raise UsageError(
                f"{stats.top_place}: the token id {stats.top_id} is beyond the limit of a vocabulary, "
                f"{MAX_VOCAB:,}. Check how the ids were written."
            )
        stats.check_vocabulary(self._vocab_size)
        self._top_id = max(self._top_id, stats.top_id)
        return tokenised

    def check_end_token(self) -> None:
        """Refuse to train on texts that nothing would end, unless the user has asked for that."""
        needs_one = any(encoder.format.kind != "ids" and not encoder.chat for encoder in self._encoders)
        if needs_one and self._tokenizer.eos_id is None and self._config.data.eos_token is None:
            raise UsageError(
                f"The tokenizer {tokenizer_name(self._config)} names no end token, so the model would never "
                "learn where a text ends. Name one with data.eos_token, or set data.eos_token='' for none."
            )

    def source_facts(self, reading: PreparedSource) -> SourceFacts:
        """Return the facts from which earlier releases computed this source's cache key and stream name."""
        source, encoder = reading.source, reading.encoder
        assert encoder and not isinstance(source, TokenFiles)
        tokenizer = None if encoder.format.kind == "ids" else self._tokenizer
        return SourceFacts(
            identity=source.identity,
            formats=list(map(format_of, reading.files)),
            file_hashes=hash_files(reading.files, reading.data, self._cache) if reading.files else None,
            data=vars(reading.data),
            kind=encoder.format.kind,
            fields=list(encoder.format.fields),
            tokenizer=tokenizer.identity if tokenizer else None,
            frames_text=bool(tokenizer and (tokenizer.eos_text or tokenizer.bos_ids)),
            has_new_end_token=bool(tokenizer and "eos_token" in tokenizer.additions),
            chat=encoder.chat,
            seq_len=reading.seq_len,
        )

    def stream_vocab(self, encoder: Encoder) -> int | None:
        """Return the size that the ids of a stream are checked against as they are read."""
        if self._vocab_size is not None or encoder.format.kind != "ids":
            return self._vocab_size
        if not self._config.data.tokenizer:
            raise UsageError("The largest id of a stream is not known ahead; set model.vocab_size.")
        return self._tokenizer.vocab_size

    def _prepare_prompts(
        self, source: Source, data: DataConfig, seq_len: int, key: list[Any]
    ) -> PreparedSource:
        detected = self._cache.value("layouts", [*key, "prompts"], lambda: vars(detect_prompts(source, data)))
        data = replace(
            data, packing="none", overlong="drop"
        )  # a step takes whole prompts, and packs rollouts
        limit = seq_len - self._config.rollout.max_tokens
        encoder = PromptEncoder(RecordFormat(**detected), self._tokenizer, data, limit)
        return self._register(PreparedSource(source, data, seq_len, encoder, has_prompts=True))

    def _register(self, reading: PreparedSource) -> PreparedSource:
        """Note a source's encoder, and check that a stream's first records suit it."""
        source, encoder = reading.source, reading.encoder
        assert encoder and not isinstance(source, TokenFiles)
        self._encoders.append(encoder)
        if reading.data.streaming:
            key = tokens_key(source, encoder, reading.data)
            self._cache.value("probes", key, lambda: probe_stream(source, encoder))
        return reading

    def _released_key(self, reading: PreparedSource) -> list[Any] | None:
        objective = self._config.objective
        if objective.columns or objective.samples_rollouts:  # no release cached those
            return None
        return released_token_key(self.source_facts(reading))

    def _map(self, source: TokenFiles, reading: PreparedSource) -> Tokenised:
        if self._config.objective.columns:
            raise UsageError(
                f"{source.name} holds only token ids, and none of objective.columns. Use records with "
                "input_ids and those columns, as in a JSONL or Parquet file."
            )
        if self._config.objective.kind.examples == "pairs":
            raise UsageError(
                f"{source.name} holds token ids; objective=dpo needs 'chosen' and 'rejected' answers."
            )
        if self._config.objective.samples_rollouts:
            cause = self._config.objective.sampling_key
            raise UsageError(f"{source.name} holds token ids; {cause} needs records with a 'prompt'.")
        self.maps_tokens = True
        return map_tokens(source, self._end_token, reading.data, reading.seq_len, self._cache)

    def _end_token(self) -> EndToken:
        data, model = self._config.data, self._config.model.path
        if data.eos_id is not None:
            return EndToken(data.eos_id)
        try:
            return EndToken(self._tokenizer.eos_id, is_default=not (data.tokenizer or model))
        except UsageError:
            if data.tokenizer or not Path(model or "").is_dir():
                raise
            return EndToken(None)  # a model's folder need not hold a tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return open_tokenizer(self._config)


def _has_masks(source: Source, encoder: Encoder) -> bool:
    """Return True if a leading input_ids example has a prompt: unlabelled tokens before labelled ones."""
    with suppress(UsageError):  # a bad record is reported when training reads it
        for record in islice(read_all(source), _RECORDS_PROBED):
            documents = encoder.encode([record]).documents
            is_masked = documents.targets == IGNORE
            is_masked[documents.starts] = False  # nothing predicts these anyway
            if np.any(is_masked[:-1] & (documents.targets[1:] != IGNORE)):
                return True
    return False


def make_encoder(
    record_format: RecordFormat,
    tokenizer: Tokenizer | None,
    config: DataConfig,
    seq_len: int,
    columns: Sequence[str] = (),
) -> Encoder:
    if record_format.kind == "preference":
        assert tokenizer
        return PreferenceEncoder(record_format, tokenizer, config, seq_len)
    return Encoder(record_format, tokenizer, config, seq_len, columns)


class SourceFinder:
    """Turns the paths of a config into sources.

    `given` holds the caller's Datasets, by their stand-in paths.
    """

    def __init__(self, given: Mapping[str, Source], cache: Cache) -> None:
        self._given, self._cache = given, cache
        self._accounted: set[Path] = set()  # files that are trained on, or were said to be left out

    @progress.working()
    def training(self, part: DataConfig, whole: DataConfig) -> Source | TokenFiles:
        """Return a training source, without the files that are named as validation data.

        `part` is one source of a data mix, or else `whole` itself.
        """
        if part.path is None:
            return Stdlib()
        if part.path in self._given:
            return self._given[part.path]
        if part.source == "hub" and not _is_elsewhere(part.path):
            return Hub(part.path, part, self._cache)
        listing, validation = list_files(part.path, "data.path", part), set[Path]()
        for data in (whole, *whole.named_sets().values()):
            if data.eval_path and data.eval_path not in self._given and not _is_on_hub(data):
                validation |= {
                    file.resolve() for file in list_files(data.eval_path, "data.eval_path", data).files
                }
        listing.report(validation)
        files = [file for file in listing.files if file.resolve() not in validation]
        self._accounted |= {file.resolve() for file in (*files, *listing.unread, *listing.other_splits)}
        return self._local(part.path, files or listing.files, part)

    @progress.working()
    def validation(self, data: DataConfig) -> Source | TokenFiles:
        """Return the source that data.eval_path or data.eval_split names."""
        path = data.eval_path or data.path or ""
        if path in self._given:
            return self._given[path]
        if _is_on_hub(data):  # with data.streaming left on, `datasets` does not download the other splits
            if not data.eval_split and (path == data.path or _has_validation_split(Path(path).expanduser())):
                log.warning(
                    "data.eval_path=%s is scored on its split %s; name another with data.eval_split",
                    path,
                    data.split,
                )
            return Hub(path, replace(data, split=data.eval_split or data.split), self._cache)
        listing = list_files(path, "data.eval_path", data)
        listing.report(self._accounted)
        return self._local(path, listing.files, replace(data, streaming=False))

    def _local(self, name: str, files: list[Path], data: DataConfig) -> Source | TokenFiles:
        if holds_tokens(files[0]) and is_url(name):
            copies = {copy.path: copy for copy in (download(file, self._cache) for file in files)}
            return TokenFiles(name, list(copies), copies)
        if holds_tokens(files[0]):
            return TokenFiles(name, files)
        return Files(name, files, data, self._cache)


def _is_on_hub(data: DataConfig) -> bool:
    """Return True if the validation data are a dataset's split. Under data=hub they may still be files."""
    path = data.eval_path or ""
    names_files = "*" in path or _is_elsewhere(path) or Path(path).expanduser().is_file()
    return not names_files and (data.source == "hub" or data.eval_split is not None)


def _is_elsewhere(path: str) -> bool:
    """Return True for a URL that is not the hub's."""
    return is_url(path) and not path.startswith("hf://")


def _has_validation_split(folder: Path) -> bool:
    splits = find_splits(folder, list(filter(format_of, visible_files(folder))))
    return bool({"validation", "test"} & set(splits.values()))
