"""The inputs of a sweep's jobs: hashes that reveal an edit, and the size of their validation data."""

import json
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from launcher.checkpoint import fingerprints
from launcher.common.errors import RunError, UsageError
from launcher.common.redaction import redact
from launcher.config.keys import Trait, traits
from launcher.config.schema import Config
from launcher.data.builder import DatasetBuilder
from launcher.data.cache import Cache
from launcher.data.loader import SourceFinder
from launcher.data.order.stream import ReaderGroup
from launcher.data.read.sources import detect_source_format
from launcher.data.read.token_files import TokenFiles
from launcher.data.sequences import IGNORE
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.launch import processes
from launcher.storage.rundir import RunDirectory
from launcher.storage.upgrade import checksums_of_edited_code


class InputHashes:
    """Hashes of the files that jobs read, each computed once however many jobs share it."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self._tokenizers: dict[str, str | None] = {}

    def of(self, config: Config) -> dict[str, str]:
        """Return a hash of each local file or URL that affects the job's result. A missing one has none."""
        found: dict[str, str | None] = {}
        targets = _training_code(config)
        if targets:
            code = fingerprints.code_fingerprints(config)
            found = {_name(key, target): code[key] for key, target in targets.items()}
        models = {"model.path": config.model.path, "data.tokenizer": config.data.tokenizer}
        models |= {"data.chat_template": config.data.chat_template, "teacher.path": config.teacher.path}
        for key, path in models.items():
            if not path:
                continue
            name = _name(key, path)
            if name not in self._known:
                self._known[name] = fingerprints.model_fingerprints(config).get(key)
            found[name] = self._known[name]
        sources = [("data.path", part.path, part) for part, _ in config.data.parts()]
        for data in (config.data, *config.data.named_sets().values()):
            sources.append(("data.eval_path", data.eval_path, data))
        for key, path, data in sources:
            if not path:
                continue
            name = _name(key, path) + (", streamed" if data.streaming else "")
            if name not in self._known:
                self._known[name] = fingerprints.data_fingerprint(path, key, data)
            found[name] = self._known[name]
        return {name: value for name, value in found.items() if value and value != fingerprints.MISSING}

    def tokenizer(self, config: Config) -> str | None:
        """Return the hash of the job's tokenizer, or None if it has none that opens."""
        data, model = config.data, config.model
        named = (data.tokenizer, model.path, model.revision, data.chat_template, data.special_tokens)
        key = json.dumps([*named, data.template_args], default=str)
        if key not in self._tokenizers:
            self._tokenizers[key] = None
            with suppress(Exception):  # token ids need none, and a job that needs one names the cause
                self._tokenizers[key] = open_tokenizer(config).identity
        return self._tokenizers[key]


def count_validation_tokens(configs: Sequence[Config]) -> list[int | None]:
    """Return the number of tokens that each job is scored on, or None for all if none can cut an example.

    That tokenises the data, into the cache that the jobs use. Plain text is never cut unless a key says so.
    """
    receiver, sender = Pipe(duplex=False)
    # In a child process, since the jobs must not inherit a tokenizer's threads.
    process = processes.start(_send_counts, configs, sender)
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        raise RunError("The validation data of the jobs could not be read; see the error above.") from None
    finally:
        process.join()


def _send_counts(configs: Sequence[Config], pipe: Connection) -> None:
    keys = [repr((job.data, job.train.seq_len, job.model, job.objective.name)) for job in configs]
    distinct = dict(zip(keys, configs, strict=True))
    counts: dict[str, int] = {}
    if any(map(_may_cut_examples, distinct.values())):
        for key, config in distinct.items():
            with suppress(UsageError):  # it has no validation data, or the job names the cause
                sequences = DatasetBuilder(config, None, ReaderGroup()).validation()
                counts[key] = sum(
                    int((sequences.take([index]).labels != IGNORE).sum()) for index in range(len(sequences))
                )
    pipe.send([counts.get(key) for key in keys])


def _may_cut_examples(config: Config) -> bool:
    data = config.data
    if config.objective.samples_rollouts:  # it skips a long prompt, and scores no labels
        return False
    if data.overlong != "auto" or data.packing == "concat":
        return data.overlong in ("truncate", "drop")
    with suppress(UsageError):
        for part, _ in data.parts():
            source = SourceFinder({}, Cache(data.cache_dir)).training(part, data)
            if isinstance(source, TokenFiles):
                continue
            layout = detect_source_format(source, part, config.objective.kind.examples == "pairs")
            if layout.kind not in ("text", "ids"):
                return True
    return False


def edited_code(run: RunDirectory, config: Config) -> dict[str, str]:
    """Return input hashes for a job that stored none: the old ones of the code files edited since."""
    targets = _training_code(config)
    edited = checksums_of_edited_code(run.last_start(), targets)
    return {_name(key, targets[key]): checksum for key, checksum in edited.items()}


def _training_code(config: Config) -> dict[str, str]:
    """Return the user's code that affects the job's result, as a target by config key."""
    targets = fingerprints.code_targets(config).items()
    return {key: target for key, target in targets if Trait.INCIDENTAL not in traits(key.partition("[")[0])}


def _name(key: str, path: str) -> str:
    return redact(f"{key.partition('[')[0]}={path}")
