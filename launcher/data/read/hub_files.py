"""Going straight to a row of a hub data set's file. `datasets` can only read one from its top."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.config.data import DataConfig
from launcher.data.read.decoding import record_limit, too_large, unreadable
from launcher.data.read.expansion import check_parquet
from launcher.data.read.nesting import check_parsed, too_deep
from launcher.data.read.records import BadRecord, Record, RecordOrigin

_BATCH = 64  # rows


def parquet_rows(
    file: Path, features: Any, config: DataConfig, origin: RecordOrigin, done: int
) -> Iterator[Record] | None:
    """The rows after `done`, from their row group on. None if `datasets` would convert their values."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file.open("rb"), buffer_size=1 << 20, pre_buffer=False)
    if features and ("Json(" in repr(features) or not features.arrow_schema.equals(table.schema_arrow)):
        table.close(force=True)
        return None

    def read() -> Iterator[Record]:
        number = 0
        try:
            check_parquet(file, table.metadata, file.stat().st_size, config)
            for group in range(table.num_row_groups):
                if number + (count := table.metadata.row_group(group).num_rows) <= done:
                    number += count
                    continue
                for batch in table.iter_batches(_BATCH, [group], use_threads=False):
                    for fields in batch.to_pylist():
                        if (number := number + 1) > done:
                            yield Record(fields, origin, number)
        except (OSError, pyarrow.ArrowException) as error:
            raise unreadable(file, error) from None
        finally:
            table.close(force=True)

    return read()


def holds_json_lines(file: Path, config: DataConfig) -> bool:
    if file.suffix not in (".jsonl", ".ndjson", ".json"):
        return False
    with file.open("rb") as handle:
        if handle.peek().lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"["):
            return False
        return isinstance(_parsed(handle.readline(record_limit(config))), dict)


def json_rows(
    file: Path, config: DataConfig, origin: RecordOrigin, done: int, offset: int | None
) -> Iterator[Record]:
    """The rows after `done`, of which the first lies at the byte `offset` if that is known."""
    number = done if offset else 0
    with file.open("rb") as handle:
        at = handle.seek(offset or 0)
        while line := handle.readline(record_limit(config) + 1):
            if len(line) > record_limit(config):
                raise too_large(origin.at(number + 1), config)
            if line.strip() and (number := number + 1) > done:
                yield Record(_parsed(line), origin, number, offset=at)
            at += len(line)


def _parsed(line: bytes) -> Any:
    try:
        text = line.decode("utf-8-sig")
        check_parsed(value := json.loads(text), text)
    except BadRecord as fault:
        return fault
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return BadRecord(f"this is not JSON ({getattr(error, 'msg', error)})")
    return value
