"""The fix that a refusal suggests works when it is followed, and only warnings that matter reach stderr."""

import contextlib
import io
import shlex

import pytest

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.train.run import run
from tests.forked import run_forked
from tests.ranks import on_ranks
from tests.support import QUICK
from tests.train.runs import attempt

FILES = {
    "text.txt": b"The mesh decides where a run is computed.\n" * 40,
    "latin.txt": "café au lait\n".encode("cp1252") * 90,
    "hints.jsonl": b'{"prompt": "Double 2.", "completion": "4.", "hint": "add the number to itself"}\n' * 9,
    "broken.jsonl": b'{"text": "some more words"}\n' * 9 + b'{"text":\n',
    "body.jsonl": b'{"body": "some more words"}\n' * 9,
    "pairs.jsonl": b'{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 9,
    "harmless.jsonl": b'{"text": "some more words", "id": 7, "url": "a/b"}\n' * 9 + b'{"text": ""}\n',
}
# A refused command, and the words of its message that fix it. A pair is a key that it names, and a value.
REFUSALS = [
    ("data.path=hints.jsonl", "'data.ignore_columns=[hint]'"),
    ("data.path=hints.jsonl train.seq_len=64", "data.columns.hint=context"),
    ("data.path=latin.txt", "data.encoding=cp1252"),
    ("data.path=broken.jsonl", "data.skip_bad_rows=true"),
    ("data.path=body.jsonl", ("data.field", "body")),
    ("data.path=pairs.jsonl", "objective=dpo"),
    ("data.path=pairs.jsonl objective=dpo data.packing=concat", "data.packing=fit"),
    ("objective=dpo", "objective=lm"),
    ("model.vocab_size=100", ("model.vocab_size", "320")),
    ("model.heads=6 model.kv_heads=2", ("model.head_dim", "8")),
    ("model.active_experts=2", "model.experts=8"),
    ("model.experts=4 moe.balance=none moe.weight=0.1", "moe.balance=loss"),
    ("lora.alpha=8", "lora.rank=16"),
    ("precision=fp8", "precision=bf16"),
    ("run.device=cuda", "run.device=cpu"),
    ("eval.patience=2 data.eval_path=body.txt", "eval.every=100"),
    ("data.streaming=true train.steps=null train.epochs=0.1", "data.streaming=false"),
    ("optim=custom optim.target=torch.optim.Rprop", "optim.weight_decay=0"),
    ("fsdp.reshard_after_forward=3", ("fsdp.reshard_after_forward", "true")),
    ("resume=base train.steps=4 train.seq_len=16", "train.new_phase=true"),
    ("resume=base train.steps=4 data.path=body.txt", "train.new_phase=true"),
    ("resume=base train.steps=1", ("train.steps", "3")),
]
BASE = [*QUICK, "train.steps=2", "data=files", "data.path=text.txt", "data.eval_fraction=0"]


@pytest.fixture
def folder(tmp_path, no_gpus):
    for name, content in {**FILES, "body.txt": b"Another text, which is long enough.\n" * 9}.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def _train(*arguments):
    return attempt(lambda: run(load_config(arguments))).value


def _follow_each(world, folder):
    faults = []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        _train(*BASE, "run.dir=base")
        for number, (command, fix) in enumerate(REFUSALS):
            start = [] if command.startswith("resume=") else BASE
            arguments = [*start, *command.split(), f"run.dir=run{number}"]
            named, added = (fix, *shlex.split(fix)) if isinstance(fix, str) else (fix[0], "=".join(fix))
            refusal, result = _train(*arguments), _train(*arguments, added)
            if not isinstance(refusal, UsageError) or named not in str(refusal):
                faults.append(f"{command} gave {refusal}")
            elif getattr(result, "status", None) != "completed":
                faults.append(f"{command} {added} gave {result}")
    return faults


def test_following_a_refusal_gives_a_run_that_completes(folder):
    assert not on_ranks(1, _follow_each, folder)[0]


def _stderr_of(world, folder, name):

    overrides = [
        *BASE,
        f"data.path={folder / name}",
        "data.skip_bad_rows=true",
        f"run.dir={folder}/{name}.run",
    ]
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        run(load_config(overrides))
    return stderr.getvalue()


def test_only_what_needs_action_is_a_warning(folder):
    assert on_ranks(1, _stderr_of, folder, "harmless.jsonl") == [""]
    (warning,) = on_ranks(1, _stderr_of, folder, "broken.jsonl")
    assert warning == f"warning: {folder}/broken.jsonl: 1 example skipped: malformed\n"
    assert warning in (folder / "broken.jsonl.run/train.log").read_text()
    assert warning in run_forked(
        "prepare", *BASE, "data.path=broken.jsonl", "data.skip_bad_rows=true", cwd=folder
    )


def test_the_help_begins_with_the_subcommands_and_their_examples():
    text = run_forked("--help")
    assert text.index("python -m launcher export runs/first") < text.index("torchrun") < text.index("Flags")
