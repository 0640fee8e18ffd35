"""Whole runs of GRPO on real ranks, against one process: the three promises, and failing rewards."""

import signal

import pytest

from launcher.common.errors import BatchError
from launcher.storage.rundir import RunDirectory, read_records
from tests.forked import forked, run_forked
from tests.rl.support import COMMON, HERE, prompts, saved, write
from tests.support import QUICK, command, result, training_rows
from tests.train.runs import train

REWARDS = f"objective.rewards=[{HERE}:remainder,{{target:{HERE}:sometimes,weight:0.5}}]"
RECIPES = {
    "plain": "",
    "gspo": "objective.ratio=sequence objective.updates=2 objective.beta=0.1 objective.average=sequence "
    "objective.clip_low=0.01 objective.clip_high=0.02 rollout.temperature=0.7 model.tie_embeddings=true",
    "lora": "lora.rank=4 objective.updates=2 objective.beta=0.1 rollout.top_p=0.9 data.streaming=true",
    "experts": "model.experts=4 model.active_experts=2 moe.balance=bias moe.weight=0.05",
    "tools": f"rollout.target={HERE}:with_a_tool objective.truncated=skip",
}
# The recipe, the mesh of its first two steps, and that of the last.
CASES = [
    ("plain", "mesh=fsdp_tp rollout.batch=2", "mesh=hsdp mesh.replicate=2 mesh.shard=auto offload=cpu"),
    ("gspo", "mesh=fsdp_cp train.micro_batch=1", "mesh=fsdp_tp mesh.cp=2 mesh.cp_method=ulysses"),
    ("lora", "mesh=hsdp_cp mesh.replicate=2 mesh.shard=auto mesh.cp=2", "mesh=ddp recompute=full"),
    ("experts", "mesh=fsdp_ep mesh.ep=4", "mesh=fsdp_tp mesh.ep=2 rollout.gather=each_token"),
    ("tools", "mesh=fsdp rollout.gather=each_token", "mesh=fsdp_cp mesh.cp=4 rollout.gather=once"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    files = write(folder / "train.jsonl", prompts(40)), write(folder / "eval.jsonl", prompts(7, seed=1))
    return ["data=files", f"data.path={files[0]}", f"data.eval_path={files[1]}", *COMMON.split(), REWARDS]


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("alone")
    for outcome in train(data, *(f"run.dir={root / name} {line}" for name, line in RECIPES.items())):
        assert getattr(outcome.value, "status", outcome.value) == "completed"
    return root


def assert_same(run, expected):
    for row, wanted in zip(training_rows(run), training_rows(expected), strict=True):
        for one, other in zip(saved(run, row["step"]), saved(expected, row["step"]), strict=True):
            assert (one["completion_ids"], one["rewards"]) == (other["completion_ids"], other["rewards"])
            assert one["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4)
        assert row["batch_id"] == wanted["batch_id"] and row["logprob_difference"] < 1e-5
        for name in {"loss", "grad_norm", "reward", "entropy", "kl", "clipped_share"} & wanted.keys():
            assert row[name] == pytest.approx(wanted[name], rel=5e-5, abs=1e-6), (run.name, row["step"], name)
    last, wanted = (read_records(folder / "metrics.jsonl")[-1] for folder in (run, expected))
    assert last == pytest.approx(wanted, rel=1e-4)


def _stopped_and_resumed(data, alone, folder, cases, **launch):
    runs = [folder / f"{number}-{case[0]}" for number, case in enumerate(cases)]
    starts = [
        f"run.dir={run} {RECIPES[recipe]} {mesh} train.stop_at=2"
        for (recipe, mesh, _), run in zip(cases, runs, strict=True)
    ]
    assert [getattr(o.value, "step", o.value) for o in train(data, *starts, **launch)] == [2] * len(cases)
    resumes = [
        f"resume={run} {mesh} run.trust_code=true" for (_, _, mesh), run in zip(cases, runs, strict=True)
    ]
    assert [getattr(o.value, "step", o.value) for o in train(data, *resumes, **launch)] == [3] * len(cases)
    for (recipe, *_), run in zip(cases, runs, strict=True):
        assert_same(run, alone / recipe)


@pytest.mark.slow
def test_any_mesh_samples_and_trains_as_one_process(data, alone, tmp_path):
    _stopped_and_resumed(data, alone, tmp_path, CASES, ranks=4)


@pytest.mark.slow
def test_so_do_gpus(data, alone, tmp_path):
    cases = [
        ("gspo", "mesh=fsdp_cp offload=cpu", "mesh=fsdp_tp offload=none"),
        ("experts", "mesh=fsdp_ep", "mesh=fsdp"),
        ("tools", "mesh=fsdp rollout.gather=each_token", "mesh=ddp rollout.gather=once"),
    ]
    _stopped_and_resumed(data, alone, tmp_path, cases, ranks=2, device="cuda")


def test_a_run_records_its_rollouts_and_metrics(alone):
    samples, (row, *_) = saved(alone / "plain", 1), training_rows(alone / "plain")
    assert [(one["place"], one["index"]) for one in samples] == [(p, i) for p in range(5) for i in range(3)]
    assert len({tuple(one["completion_ids"]) for one in samples}) == 15
    assert {one["finish_reason"] for one in samples} == {"stop", "length"}
    for one in samples:
        assert bytes(one["prompt_ids"]).decode() == one["prompt"] and one["version"] == 1
        assert one["reward"] == one["rewards"]["remainder"] + 0.5 * (one["rewards"]["sometimes"] or 0)
    applied = [one["rewards"]["sometimes"] for one in samples if one["rewards"]["sometimes"] is not None]
    assert row["reward/sometimes"] == pytest.approx(sum(applied) / len(applied)) and len(applied) < 15
    assert row["completion_length"] == pytest.approx(sum(len(one["completion_ids"]) for one in samples) / 15)
    assert {"no_signal_share", "sampling_seconds", "reward_seconds", "training_seconds"} <= row.keys()
    assert 0 < training_rows(alone / "gspo")[0]["clipped_share"] < 0.5

    first, *_, last = read_records(alone / "plain" / "metrics.jsonl")
    assert (first["step"], last["step"], last["eval_loss"]) == (0, 3, -last["eval_reward"])
    assert "eval_loss" not in first and 0 < first["eval_reward_stderr"] < first["eval_reward"]


def test_a_groups_prompt_is_trained_on_once(alone):
    samples, (row, *_) = saved(alone / "plain", 1), training_rows(alone / "plain")
    completions = sum(len(one["completion_ids"]) for one in samples)
    assert row["tokens"] - completions < 0.5 * sum(len(one["prompt_ids"]) for one in samples)


def test_a_tools_tokens_are_masked(alone):
    samples = [one for one in saved(alone / "tools", 1) if 0 in one["mask"]]
    assert 0 < len(samples) < 15
    for one in samples:
        supplied = [token for token, own in zip(one["completion_ids"], one["mask"], strict=True) if not own]
        assert bytes(supplied).decode() == f"={one['columns']['answer']};"
        assert [turn["role"] for turn in one["messages"]] == ["assistant", "tool", "assistant"]


@pytest.mark.slow
def test_the_reward_rises_and_chooses_the_best_step(data, tmp_path):
    line = (
        f"run.dir={tmp_path} objective.rewards=[{HERE}:high_tokens] train.steps=12 eval.every=4 "
        "optim.eps=1e-8 optim.lr=0.01 rollout.eval_samples=4 rollout.keep=2 checkpointing.every=7"
    )
    train(data, line)
    scores = {
        r["step"]: r["eval_reward"] for r in read_records(tmp_path / "metrics.jsonl") if "eval_reward" in r
    }
    assert scores[0] < 0.55 and scores[12] > 0.68
    assert result(tmp_path)["best_step"] == max(scores, key=scores.get)
    assert list(RunDirectory(tmp_path).rollout_files()) == [9, 10, 11, 12]  # step 8 was the best, and saved


@pytest.mark.slow
def test_a_resume_after_a_kill_replays_the_rollouts_and_rewards(data, tmp_path):
    run, calls = tmp_path / "run", tmp_path / "calls"
    words = [*QUICK, *data[:2], *data[3:-1], "data.eval_fraction=0", f"run.dir={run}", "run.device=cpu"]
    words += [f"objective.rewards=[{{target:{HERE}:unrepeatable,args:{{calls:{calls}}}}}]", "rollout.keep=0"]
    words += ["train.steps=6", "checkpointing=sync", "checkpointing.every=2", "objective.updates=2"]
    for step in (2, 5):  # first before any checkpoint
        (tmp_path / "kill").write_text(str(step))
        with forked(command(*words)) as process:
            process.communicate(200)
        assert process.returncode in (-signal.SIGKILL, 1)
    for file in RunDirectory(run).checkpoint(4).iterdir():  # as if the kill had come before that save ended
        file.unlink()
    RunDirectory(run).checkpoint(4).rmdir()
    before, rollouts = training_rows(run), [saved(run, step) for step in (3, 4)]
    (tmp_path / "kill").unlink()

    branch = run_forked(
        f"resume={run}",
        f"run.dir={tmp_path / 'lower'}",
        "run.trust_code=true",
        "optim.lr=0.01",
        "train.stop_at=3",
    )
    assert "came from other settings" in branch and saved(tmp_path / "lower", 3) != rollouts[0]
    output = run_forked(*words, "run.nproc=2", "train.micro_batch=1", "rollout.keep=9")
    assert output.count("replays its saved rollouts") == 2
    assert [saved(run, step) for step in (3, 4)] == rollouts
    assert [calls.read_text().split().count(str(step)) for step in range(1, 7)] == [5, 5, 10, 5, 5, 5]
    for row, earlier in zip(training_rows(run)[2:4], before[2:], strict=True):
        assert (row["batch_id"], row["reward"]) == (earlier["batch_id"], earlier["reward"])
        assert row["grad_norm"] == pytest.approx(earlier["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_failing_reward_or_rollout_ends_every_rank_with_the_example(data, tmp_path):
    cases = {
        "raise": "raised ZeroDivisionError: division by zero (at ",
        "undefined": "returned nan, which is not a finite number",
        "short": "must return a list of 3 numbers",
        "hang": "has not returned in 1 s",
    }
    lines = [
        f"run.dir={tmp_path / how} objective.rewards=[{{target:{HERE}:faulty,args:{{how:{how}}}}}] "
        "objective.reward_timeout=1"
        for how in cases
    ]
    tool = f"run.dir={tmp_path / 'tool'} {RECIPES['tools']} rollout.args.fail_on=1 rollout.gather=each_token"
    *outcomes, failed_tool = train(data, *lines, tool, ranks=2)
    for (how, message), outcome in zip(cases.items(), outcomes, strict=True):
        assert isinstance(outcome.value, BatchError) and message in str(outcome.value)
        assert "The prompt: '0" in str(outcome.value) and "The columns: {'answer': " in str(outcome.value)
        assert list(RunDirectory(tmp_path / how).checkpoints()) == [1]
    assert "rollout.target raised KeyError: 'no such tool'" in str(failed_tool.value)


@pytest.mark.slow
def test_verify_eval_and_plan(data, alone, tmp_path):
    words = [*QUICK, *data, *RECIPES["gspo"].split(), "run.device=cpu"]
    output = run_forked("verify", *words, "mesh=fsdp_cp", "run.nproc=2", cwd=tmp_path)
    assert "PASSED" in output and "sampler: log-probabilities" in output
    assert "Sampling" in run_forked("plan", *words, "plan.world=2", "plan.dry_run=true", cwd=tmp_path)
    logged = read_records(alone / "plain" / "metrics.jsonl")[-1]["eval_reward"]
    assert f"{logged:.4f}" in run_forked("eval", alone / "plain", "run.trust_code=true")
