"""What a job reads: hashes by which a repeated sweep notices an edit, and the size of its validation data."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from launcher.checkpoint import fingerprints
from launcher.common.errors import RunError, UsageError
from launcher.common.redaction import redact
from launcher.config.keys import Trait, traits
from launcher.config.parse import flatten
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


class InputHashes:
    """Computes each hash once, however many jobs share the input."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self._tokenizers: dict[str, str | None] = {}

    def of(self, config: Config) -> dict[str, str]:
        """Return a hash of each local file or URL that shapes the job. A missing one has none."""
        found: dict[str, str | None] = {}
        if targets := _shaping_code(config):
            code = fingerprints.code_fingerprints(config)
            found = {_name(key, target): code[key] for key, target in targets.items()}
        models = {"model.path": config.model.path, "data.tokenizer": config.data.tokenizer}
        models["data.chat_template"] = config.data.chat_template
        for key, path in models.items():
            if path and _name(key, path) not in self._known:
                self._known[_name(key, path)] = fingerprints.model_fingerprints(config).get(key)
            if path:
                found[_name(key, path)] = self._known[_name(key, path)]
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
    process = processes.start(
        _send_counts, configs, sender
    )  # the jobs must not inherit a tokenizer's threads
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
                rows = DatasetBuilder(config, None, ReaderGroup()).validation()
                counts[key] = sum(int((rows.take([row]).labels != IGNORE).sum()) for row in range(len(rows)))
    pipe.send([counts.get(key) for key in keys])


def _may_cut_examples(config: Config) -> bool:
    data = config.data
    if data.overlong != "auto" or data.packing == "concat":
        return data.overlong in ("truncate", "drop")
    with suppress(UsageError):
        for part, _ in data.parts():
            source = SourceFinder({}, Cache(data.cache_dir)).training(part, data)
            if isinstance(source, TokenFiles):
                continue
            if detect_source_format(source, part, config.objective.kind.examples == "pairs").kind not in (
                "text",
                "ids",
            ):
                return True
    return False


def edited_code(run: RunDirectory, config: Config) -> dict[str, str]:
    """For a job of a version 1 manifest: return the checksums that its run kept of files edited since."""
    stored = flatten(run.last_start())
    edited = {}
    for key, target in _shaping_code(config).items():
        file, checksum = Path(target.rpartition(":")[0]), stored.get(f"code.{key}")
        if checksum and file.is_file() and checksum != hashlib.sha256(file.read_bytes()).hexdigest():
            edited[_name(key, target)] = str(checksum)
    return edited


def _shaping_code(config: Config) -> dict[str, str]:
    targets = fingerprints.code_targets(config).items()
    return {key: target for key, target in targets if Trait.INCIDENTAL not in traits(key.partition("[")[0])}


def _name(key: str, path: str) -> str:
    return redact(f"{key.partition('[')[0]}={path}")
