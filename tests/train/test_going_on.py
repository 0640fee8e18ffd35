"""A run after a run: from its weights, or for longer."""

import shutil
from itertools import pairwise

import pytest

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import result
from tests.train.runs import attempt, config_of
from tests.train.test_resume import column


def advice(outcome):
    return outcome.output.rpartition("To resume: python -m launcher ")[2].strip()


def _story(world, corpus, root):
    def go(line):
        return attempt(run, config_of(corpus, f"{line} run.device=cpu"))

    def start_from_weights():
        line = f"train.init_from={root}/gone run.dir={root}/second train.seq_len=48 resume=never"
        return load_config(line.split())

    seen = {"cosine": go(f"schedule.warmup=2 run.dir={root}/cosine")}
    for name in ("jump", "stopped", "gone"):
        shutil.copytree(root / "cosine", root / name)
    seen["jump"] = go(f"resume={root}/jump train.steps=12 schedule.rewarmup=1 train.stop_at=7")
    seen["drop"] = go(f"resume={root}/jump optim.lr=1e-5 train.stop_at=8")
    seen["climb"] = go(advice(seen["cosine"]))
    go(f"{advice(seen['cosine'])} resume={root}/stopped train.stop_at=7")
    seen["stopped"] = go(f"resume={root}/stopped")

    wsd = "schedule=wsd schedule.warmup=2 schedule.decay_fraction=0.4"
    wsd += " checkpointing.every=3 checkpointing.keep=1"
    seen["wsd"] = go(f"{wsd} run.dir={root}/wsd")
    seen["longer wsd"] = go(advice(seen["wsd"]))
    go(f"{wsd} train.steps=12 run.dir={root}/long")

    go(f"schedule=constant schedule.warmup=2 run.dir={root}/late")
    seen["late decay"] = go(f"resume={root}/late schedule=wsd schedule.decay_steps=2 train.steps=8")
    go(f"{wsd} train.stop_at=4 run.dir={root}/phase")
    seen["decay in a phase"] = go(f"resume={root}/phase train.new_phase=true train.global_batch=2")

    seen["config"] = start_from_weights()
    attempt(run, seen["config"])
    shutil.rmtree(root / "gone")
    seen["again"] = attempt(run, start_from_weights())
    return seen


@pytest.fixture(scope="module")
def story(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("going_on")
    return root, on_ranks(1, _story, corpus, root)[0]


def test_a_sharp_change_of_rate_is_told(story):
    _, seen = story
    assert "climbs from 3.00e-04 to its schedule by step 9" in seen["climb"].output
    assert "changes the learning rate" in seen["drop"].output
    assert not any("This resume" in seen[name].output for name in ("climb", "stopped", "longer wsd"))


def test_a_longer_run_climbs_by_default_and_a_stop_does_not_change_the_climb(story):
    root, _ = story
    rates, jumped = column(root / "cosine", "lr"), column(root / "jump", "lr")
    assert len(rates) == 12 and all(a < b for a, b in pairwise(rates[5:8]))
    assert rates[6] == pytest.approx(rates[5] + (jumped[6] - rates[5]) / 3)
    assert rates[-1] == pytest.approx(3e-4)
    for name in ("lr", "loss"):
        assert column(root / "stopped", name) == column(root / "cosine", name)


def test_wsd_goes_on_as_if_it_had_been_longer_from_the_start(story):
    root, seen = story
    assert advice(seen["wsd"]) == f"resume={root}/wsd/checkpoints/step_00000004 train.steps=12"
    assert column(root / "wsd", "loss") == column(root / "long", "loss")


def test_the_advice_does_not_go_back_to_another_schedule_or_phase(story):
    _, seen = story
    for name in ("late decay", "decay in a phase"):
        assert "checkpoints" not in advice(seen[name])


def test_another_schedule_replaces_the_steps_of_a_stored_decay(story):
    resume = f"resume={story[0]}/late"
    for words, steps in {
        "": 2,
        "schedule=wsd": 2,
        "schedule=constant": None,
        "schedule.name=linear": None,
    }.items():
        assert load_config([resume, *words.split()]).schedule.decay_steps == steps
    with pytest.raises(UsageError, match="no effect"):
        load_config([resume, "schedule=constant", "schedule.decay_steps=2"])


def test_weights_bring_their_config_and_the_same_command_goes_on(story, corpus):
    root, seen = story
    config = seen["config"]
    assert f"data.path={config.data.path}" in corpus
    assert (config.model.dim, config.train.steps, config.train.seq_len) == (32, 6, 48)
    assert "Resuming after step 6" in seen["again"].output
    assert result(root / "second")["status"] == "completed"


def test_a_command_that_names_data_takes_the_model_alone(story, corpus):
    root, seen = story
    for data in (corpus, ["data=stdlib"], ["recipe=sft", corpus[1]]):
        config, alone = load_config([f"train.init_from={root}/cosine", *data]), load_config(data)
        assert (config.data, config.schedule) == (alone.data, alone.schedule)
        assert config.model == seen["config"].model != alone.model


def test_code_in_the_config_of_the_weights_needs_consent(tmp_path):
    (tmp_path / "config.yaml").write_text("callbacks: [evil.py:Hook]")
    with pytest.raises(UsageError, match="trust_code"):
        load_config([f"train.init_from={tmp_path}"])
