"""Starting the product as a user does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent

# A run that takes a moment once torch is imported.
QUICK = [
    "model.dim=32",
    "model.layers=2",
    "model.ffn_dim=64",
    "train.seq_len=32",
    "train.global_batch=4",
    "train.steps=6",
    "log.every=1",
]


def command(*args, torchrun=None, module="launcher"):
    """`python -m launcher ARGS`, or the same under torchrun with that many ranks."""
    runner = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={torchrun}"]
    return [sys.executable, *(runner if torchrun else []), "-m", module, *map(str, args)]


def environment(changes):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": paths, **(changes or {})}


def started(argv, *, cwd=None, env=None):
    """A process whose stdout and stderr are one pipe, ended with its group when the block is left."""
    process = subprocess.Popen(
        argv,
        cwd=cwd,
        env=environment(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    return supervised(process)


@contextmanager
def supervised(process):
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun's workers have groups of their own: let it end them
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def launch(*args, torchrun=None, module="launcher", status=0, timeout=300, cwd=None, env=None):
    """Run to the end, check the exit status (None: any failure), and return all that was printed."""
    with started(command(*args, torchrun=torchrun, module=module), cwd=cwd, env=env) as process:
        return finish(process, status, timeout)


def finish(process, status, timeout):
    output, _ = process.communicate(timeout=timeout)
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def training_rows(run_dir):
    rows = [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if "batch_id" in row]


def result(run_dir):
    return json.loads((Path(run_dir) / "result.json").read_text())
