"""A stored run on data that its release read wrongly continues with the right tokens, as a new phase."""

import json
import shutil
from pathlib import Path

import pytest

import launcher
from launcher.checkpoint.state import Checkpoint
from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import UsageError
from launcher.data.order.batches import Batches
from tests.released.support import STORED, copy_stored, inside, observe_each

STORED_CORRECTED = STORED.with_name("stored_corrected")  # by store_corrected.py
UNFINISHED = {
    "splits": "folder",
    "long_prompts": "long.jsonl",
    "weights_streamed": "weights.jsonl",
    "labels": "labels.jsonl",
}
NOTICE = "continues with today's tokens, as a new phase"


def resume(name, path, *more):
    """Resume a run, and return its last step, the steps of its phases, its log and the text that it saw."""
    seen, batch = [], Batches.batch

    def watched(batches, step, rows):
        seen.append(batch(batches, step, rows))
        return seen[-1]

    config = launcher.load_config([f"resume={name}", f"data.path={path}", "run.device=cpu", *more])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batches, "batch", watched)
        step = launcher.Trainer(config).run().step
    phases = Checkpoint.read(Path(f"{name}/checkpoints/step_{step:08d}")).progress.phases
    tokens = bytes(token for rows in seen for token in rows.tokens.flatten().tolist() if 0 < token < 256)
    log = Path(f"{name}/train.log").read_text()
    return {"step": step, "phases": [phase.step for phase in phases], "log": log, "text": tokens.decode()}


def _resume_in_two_launches(name):
    shutil.copytree(name, f"{name}-whole")
    first = resume(name, UNFINISHED[name], "train.stop_at=3")
    second = resume(name, UNFINISHED[name])
    return first, second, resume(f"{name}-whole", UNFINISHED[name])


def _resume_all():
    seen = observe_each(_resume_in_two_launches, UNFINISHED)
    return seen | observe_each(resume, ["labels_finished"], "labels.jsonl")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return inside(copy_stored(tmp_path_factory, STORED_CORRECTED), _resume_all)


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_run_continues_with_the_right_tokens_and_says_so_once(seen, name):
    assert not isinstance(seen[name], str), seen[name]
    first, second, whole = seen[name]
    assert (second["step"], second["phases"]) == (whole["step"], whole["phases"]) == (4, [2])
    assert whole["text"] and "X" not in whole["text"]
    assert whole["text"].endswith(second["text"])
    assert first["log"].count(NOTICE) == second["log"].count(NOTICE) == 1


def test_a_finished_run_stays_finished(seen):
    assert not isinstance(seen["labels_finished"], str), seen["labels_finished"]
    assert (seen["labels_finished"]["step"], seen["labels_finished"]["text"]) == (2, "")


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(copy_stored(tmp_path_factory, STORED_CORRECTED))
    return Path.cwd()


@pytest.mark.usefixtures("folder")
def test_other_data_still_need_a_phase_to_be_asked_for():
    with pytest.raises(UsageError, match=r"train\.new_phase=true"):
        resume("splits", "long.jsonl")


@pytest.mark.usefixtures("folder")
def test_a_preview_does_not_pass_off_corrected_batches_as_the_runs():
    with pytest.raises(UsageError, match="now give other tokens"):
        SUBCOMMANDS["preview"]("preview", ["splits", "data.path=folder", "--step", "1"])


@pytest.mark.parametrize("holder", [lambda state: state, lambda state: state["data"]])
def test_a_checkpoint_of_a_later_release_is_refused(folder, holder):
    file = folder / "labels/checkpoints/step_00000002/state.json"
    state = json.loads(file.read_text())
    holder(state)["version"] = 99
    file.write_text(json.dumps(state))
    with pytest.raises(UsageError, match="written by a later release"):
        Checkpoint.read(file.parent)
