"""DPO computes a pair's prompt once, and the reference's scores once in a run. No result changes."""

from unittest import mock

import pytest

from launcher.batching import micro_batcher
from launcher.objectives import score_cache
from launcher.train.callbacks import Callback
from launcher.train.run import run
from tests.preferences.support import write
from tests.ranks import on_ranks
from tests.train.runs import config_of

STEPS = (
    "objective=dpo model.init_std=0.1 train.seq_len=256 train.global_batch=4 train.micro_batch=2 "
    "train.steps=6 data.packing=none eval.every=2 schedule=constant schedule.warmup=0 "
    "optim.eps=0.01 optim.lr=0.02"
)


def _watched(world, data, line):
    """Return each step's result, its passes without gradients, and the tokens that all ranks trained on."""
    results, passes, tokens = [], [], []

    def count(stage, args):
        (tokens if stage.training else passes).append((len(results) + 1, args[0].numel()))

    def watch(loop):
        loop.train_step.model.stages[0].register_forward_pre_hook(count)

    config = world.run_on_rank0(lambda: config_of(data, line))
    final = run(config, [Callback(lambda loop, result: results.append(result), on_start=watch)])
    trained = sum(world.all_gather_object(sum(size for _, size in tokens)))
    return results, [step for step, _ in passes], trained, final.eval_loss


def _with_and_without(world, data, folder):
    saving = _watched(world, data, f"{STEPS} run.dir={folder}/a")
    _watched(world, data, f"{STEPS} run.dir={folder}/b train.stop_at=3")
    resumed = _watched(world, data, f"resume={folder}/b")
    with (
        mock.patch.object(micro_batcher, "shares_prompts", return_value=False),
        mock.patch.object(score_cache, "_MOST_DOCUMENTS", 0),
    ):
        return saving, resumed, _watched(world, data, f"{STEPS} run.dir={folder}/c")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    rows = [
        {"prompt": f"{n} " + "ring " * (16 + n // 2), "chosen": "a" * (5 + n), "rejected": "ab" * 6}
        for n in range(11)
    ]
    files = write(folder / "train.jsonl", rows[:8]), write(folder / "eval.jsonl", rows[8:])
    data = ["data=files", f"data.path={files[0]}", f"data.eval_path={files[1]}"]
    return on_ranks(2, _with_and_without, data, folder)[0]


def test_the_results_are_those_of_separate_copies_and_a_reference_pass_in_each_step(runs):
    saving, _, plain = runs
    for one, other in zip(saving[0], plain[0], strict=True):
        assert (one.batch_id, one.tokens) == (other.batch_id, other.tokens)
        assert (one.loss, one.grad_norm) == pytest.approx((other.loss, other.grad_norm), rel=2e-5)
    assert saving[3] == pytest.approx(plain[3], rel=2e-5) and saving[0][-1].loss < 0.6


def test_long_prompts_take_little_more_than_half_the_tokens(runs):
    saving, _, plain = runs
    assert saving[2] < 0.65 * plain[2]


def test_the_reference_runs_in_the_first_epoch_and_the_first_evaluation(runs):
    saving, resumed, plain = runs
    assert saving[1] == [1, 2, 3, 3, 5, 7]  # an evaluation counts with the step after it
    assert plain[1] == [1, 2, 3, 3, 3, 4, 5, 5, 5, 6, 7, 7]
    assert len(resumed[1]) == 2 and resumed[0] == saving[0][3:]  # bit for bit
