"""What each of three ranks does for test_stream.py."""

import json
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from launcher.common.errors import UsageError
from launcher.config.data import MixPart
from launcher.config.schema import RunConfig
from launcher.data.corpus import open_corpus
from launcher.data.read.sources import Files
from tests.data.support import configure

BATCH, RESUME_AFTER = 5, 17
SHARES = [range(3), range(3, 5), range(5, 5)]
STREAM = {"streaming": True, "stream_lanes": 4, "stream_block": 60}


def cases(folder, scratch):
    mix = [MixPart(f"{folder}/a.jsonl", 2), MixPart(f"{folder}/b.parquet")]
    return {
        "cached": {"path": folder, "packing": "fit", "cache_dir": f"{scratch}/cache"},
        "stream": {"path": folder, "eval_fraction": 0.1, **STREAM},
        "few lanes": {"path": folder, **STREAM, "stream_lanes": 2},
        "mixture": {"mix": mix, "packing": "fit", **STREAM},
    }


def serve(world, keys, first, last, position=None):
    with closing(open_corpus(configure(**keys, batch=BATCH), world, 9999)) as corpus:
        if position:
            corpus.train.seek(first - 1, position)
        batches = [corpus.train.batch(step, SHARES[world.rank]) for step in range(first, last + 1)]
    return [[x.tolist() for x in (r.tokens, r.labels, r.positions)] for r in batches], corpus.train


def work(world, folder, scratch):
    positions = json.loads((scratch / "positions.json").read_text())
    report = {"errors": []}
    for name, keys in cases(folder, scratch / "cold").items():
        fresh, train = serve(world, keys, 1, 40)
        resumed, _ = serve(world, keys, RESUME_AFTER + 1, 40, positions[name])
        report[name] = {"fresh": fresh, "resumed": resumed, "position": train.position(RESUME_AFTER)}
    with patch.object(Files, "read", autospec=True, side_effect=Files.read) as read:
        serve(world, {"path": folder, **STREAM}, 1, 8)
    report["shards"] = [call.args[1] for call in read.call_args_list]
    broken = {"path": scratch / "broken.jsonl"}
    stale = {"path": folder / "a.jsonl" if world.rank == 2 else folder}
    for keys in (broken, broken | STREAM, stale):
        try:
            serve(world, keys, 1, 99)
        except UsageError as error:
            report["errors"].append(str(error))
    (scratch / f"rank{world.rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    from launcher.parallel.world import join_world

    with join_world(RunConfig(device="cpu")) as world:
        work(world, *map(Path, sys.argv[1:]))
