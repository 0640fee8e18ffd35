"""Prompts as data, the rewards, and what is refused, with no ranks."""

import csv
import json
import threading
from contextlib import closing

import pytest
from transformers import AutoTokenizer

from launcher.common.errors import BatchError, UsageError
from launcher.config.hydra.compose import load_config
from launcher.data.builder import DatasetBuilder
from launcher.data.order.stream import ReaderGroup
from launcher.data.tokenize.tokenizer import open_tokenizer
from launcher.rollouts import builtin_rewards
from launcher.rollouts.rewards import Rewards, advantages
from launcher.rollouts.rollout import Rollout, RolloutSampler, begin_groups
from launcher.storage.rollouts import read_rollouts, write_rollouts
from launcher.storage.rundir import RunDirectory, choose_directory
from launcher.tracking.report import write_report
from tests.rl.support import prompts, write

GRPO = ["objective=grpo", "objective.rewards=[final_number]", "rollout.max_tokens=20", "train.seq_len=100"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


def read(path, count, *words):
    """The first rollout of each of a step's groups, and those of the validation prompts."""
    config = load_config(
        [
            *GRPO,
            "data=files",
            f"data.path={path}",
            f"train.global_batch={count}",
            "data.shuffle=false",
            *words,
        ]
    )
    with closing(DatasetBuilder(config, None, ReaderGroup()).corpus()) as corpus:
        parts = [corpus.train.batch(1, range(count))]
        parts += [corpus.validation.take(range(len(corpus.validation)))] if corpus.validation else []
    return [[one for (one,) in begin_groups(part, range(len(part.tokens)), 1)] for part in parts]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_record_of_any_size_reaches_the_rewards_and_a_long_prompt_is_skipped(tmp_path, streaming):
    columns = {"tests": ["assert f(1) == 'é'" * 200], "meta": {"level": None, "scale": 0.1}}
    rows = [{"prompt": "a" * 81}, {"prompt": "b" * 80, **columns}, {"prompt": CHAT, "secret": 1, "id": 4}]
    words = "data.eval_fraction=0", "data.ignore_columns=[secret]", f"data.streaming={streaming}"
    ((text, chat),) = read(write(tmp_path / "p.jsonl", rows), 2, *words)
    assert (text.prompt, bytes(text.prompt_ids), text.columns) == ("b" * 80, b"b" * 80, columns)
    assert (chat.prompt, chat.columns) == (CHAT, {"id": 4})
    assert bytes(chat.prompt_ids) == b"system: Be brief.\nuser: Why?\nassistant: "


def test_a_chats_last_answer_is_no_part_of_the_prompt_and_is_a_reference(tmp_path):
    messages = [*CHAT, {"role": "assistant", "content": "It is 42."}]
    ((one,),) = read(write(tmp_path / "p.jsonl", [{"messages": messages}]), 1, "data.eval_fraction=0")
    assert one.prompt == CHAT and b"42" not in bytes(one.prompt_ids)
    assert builtin_rewards.final_number(["42"], column="messages", messages=[one.columns["messages"]]) == [1]


@pytest.mark.parametrize("header", [["question", "answer"], ["prompt"]])
def test_prompts_are_read_from_a_spreadsheet(tmp_path, header):
    rows = [["One, two; three, four?", "5"][: len(header)], ["Six, seven?", "8"][: len(header)]]
    with (tmp_path / "p.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    (found,) = read(tmp_path / "p.csv", 2, "data.eval_fraction=0")
    assert [one.prompt for one in found] == [row[0] for row in rows]
    assert found[1].columns.get("answer") == ("8" if "answer" in header else None)


def test_a_validation_prompt_is_not_trained_on_whatever_its_other_columns_hold(tmp_path):
    rows = prompts(9)
    held = write(tmp_path / "eval.jsonl", [{**row, "id": "other" * n} for n, row in enumerate(rows[:4])])
    trained, validated = read(write(tmp_path / "p.jsonl", rows), 10, f"data.eval_path={held}")
    assert [one.prompt for one in trained] == [row["prompt"] for row in rows[4:]] * 2
    assert [one.prompt for one in validated] == [row["prompt"] for row in rows[:4]]

    doubled = write(tmp_path / "twice.jsonl", [{**row, "id": n} for n, row in enumerate(prompts(300) * 2)])
    trained, validated = read(doubled, 600)
    assert len(validated) > 15 and not {one.prompt for one in trained} & {one.prompt for one in validated}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2]}, "there is no field"),
        ({"prompt": "Describe it.", "image": "cat.png"}, "images, audio or video"),
        ({"prompt": "a" * 90}, "leaves no room for rollout.max_tokens"),
    ],
)
def test_data_that_give_no_prompt_are_refused(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path / "p.jsonl", [row]), 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("objective=grpo", "needs a reward"),
        ("rollout.temperature=0.5", "is for objective=grpo"),
        ("objective=dpo objective.group_size=4", "is for objective=grpo"),
        ("objective=dpo objective.beta=0", "nothing to learn"),
        *(
            (f"{' '.join(GRPO)} {words}", message)
            for words, message in {
                "mesh=fsdp_pp": "does not combine with mesh.pp",
                "rollout.max_tokens=100": "leaves no room",
                "objective.group_size=1": "objective.group_size",
                "rollout.temperature=0": "rollout.temperature",
                "data.overlong=truncate": "never cuts a prompt",
                "train.tokens=1000": "not known ahead",
                "objective.loss=ipo": "is for objective=dpo",
            }.items()
        ),
    ],
)
def test_keys_that_cannot_be_used_are_refused(words, message):
    with pytest.raises(UsageError, match=message):
        load_config(words.split())


@pytest.mark.parametrize(
    ("answer", "expected", "reward"),
    [
        ("So 3 + 4 = 1,234.", "steps 5\n#### 1234", 1),
        ("It costs $18.00", 18, 1),
        ("-5", "5", 0),
        ("10-5", 5.0, 1),
        ("It is \u22120.50", "-.5", 1),
        ("1,2,3", "3", 1),
        ("none", 0, 0),
        ("7", "", None),
        ("7", float("nan"), None),
    ],
)
def test_final_number(answer, expected, reward):
    assert builtin_rewards.final_number([answer], answer=[expected]) == [reward]


def test_the_other_built_in_rewards():
    turns = [{"role": "assistant", "content": " Paris\n"}, {"role": "tool", "content": "ok"}]
    assert builtin_rewards.exact_match([turns, "paris", "3"], answer=["Paris", "Paris", 3.0]) == [1, 0, 1]
    assert builtin_rewards.exact_match(["paris"], "city", ignore_case=True, city=["Paris"]) == [1]
    assert builtin_rewards.regex(["<a>x\ny</a>", "<a>"], "^<a>.*</a>$") == [1, 0]
    import trl.rewards

    ids = [[1] * n for n in (3, 6, 7, 10, 12)]
    assert builtin_rewards.length(ids, 10, 6) == trl.rewards.get_soft_overlong_punishment(10, 4)(ids)


def _group(*rewards, prompt="?"):
    return [Rollout(0, n, prompt, {"answer": 3}, [1], [2], text="3", reward=r) for n, r in enumerate(rewards)]


def test_advantages_leave_out_the_samples_with_no_reward():
    assert advantages(_group(1, None, 0, 5), "leave_one_out") == [1 - 2.5, 0, 0 - 3, 5 - 0.5]
    assert (
        advantages(_group(0.1, 0.1, 0.1), "group_std")
        == advantages(_group(None, 1, None), "group")
        == [0] * 3
    )


_MEETING = threading.Barrier(6, timeout=20)


def meets(completions):
    """Returns only once the calls of two such functions for three groups are all under way."""
    _MEETING.wait()
    return [1] * len(completions)


class Meddling:
    def __init__(self, value):
        self.value = value

    def __call__(self, prompts, completions, completion_ids, answer, **_):
        assert prompts == [CHAT] * 2 and completions[0][0]["role"] == "assistant" and answer == [3, 3]
        completion_ids[0].clear()
        return [self.value, None]


def on_main_thread(completions):
    if threading.current_thread() is not threading.main_thread():
        raise ValueError("signal only works in main thread of the main interpreter")
    return [1] * len(completions)


def _score(entries, groups, *words):
    Rewards(load_config([*GRPO, f"objective.rewards=[{entries}]", *words])).score(groups, 0)
    return [one.reward for group in groups for one in group]


def test_rewards_run_in_parallel_and_cannot_change_a_rollout():
    groups = [_group(None, None, prompt=CHAT) for _ in range(3)]
    entries = f"{__name__}.meets,{{target:{__name__}.meets,name:again,weight:2}},"
    assert _score(entries + f"{{target:{__name__}.Meddling,args:{{value:4}}}}", groups) == [7, 3] * 3
    assert groups[0][0].completion_ids == [2]


def test_rewards_that_cannot_be_called_name_the_fix():
    with pytest.raises(BatchError, match=r"Set objective\.reward_threads=0"):
        _score(f"{__name__}.on_main_thread", [_group(None)])
    assert _score(f"{__name__}.on_main_thread", [_group(None)], "objective.reward_threads=0") == [1]
    for entries, message in {
        "regex": "missing a required argument: 'pattern'",
        "{target:length,args:{most:3}}": "do not fit",
        "final_number,final_number": "Two rewards are named",
        "{target:exact_match,args:{column:city}}": "no column 'city'",
    }.items():
        with pytest.raises((UsageError, BatchError), match=message):
            _score(entries, [_group(None)])


def test_a_reply_gives_the_tokens_of_the_chat_template(tmp_path):
    config = load_config([*GRPO, "data.chat_template=chatml", "rollout.max_tokens=90"])
    tokenizer = open_tokenizer(config)
    tokenizer.save_pretrained(tmp_path)
    theirs, answer, more = AutoTokenizer.from_pretrained(tmp_path), "So.", {"role": "user", "content": "And?"}

    def ids(messages):
        return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    sampler = RolloutSampler(None, tokenizer, config, 1)
    for ending in ([], [theirs.convert_tokens_to_ids("<|im_end|>")]):  # a stop string may end a turn
        one, said = Rollout(0, 0, CHAT, {}, ids(CHAT)), [*answer.encode(), *ending]
        sampler.add(one, said, [0] * len(said))
        sampler.reply(one, [more])
        assert one.prompt_ids + one.completion_ids == ids(
            [*CHAT, {"role": "assistant", "content": answer}, more]
        )
        assert sum(one.mask) == len(said) and one.finish_reason == "stop"
    sampler.supply(one, "x" * 90)
    assert len(one.completion_ids) == 90 and one.finish_reason == "length"


def test_saved_rollouts_are_versioned_and_a_users_files_are_safe(tmp_path):
    run = RunDirectory(tmp_path)
    for step in (1, 2, 3, 2):
        write_rollouts(run, step, [{"reward": step}])
    assert list(run.rollout_files()) == [1, 2] and read_rollouts(run, 2) == [{"reward": 2}]
    for content, message in ((json.dumps({"version": 2}), "later release"), ('{"version": 1', "damaged")):
        run.rollouts_file(2).write_text(content)
        with pytest.raises(UsageError, match=message):
            read_rollouts(run, 2)
    with pytest.raises(UsageError, match="which no run wrote"):
        choose_directory(str(tmp_path), "auto")


def test_the_report_shows_rewards_and_completions_as_text(tmp_path):
    run, markup = RunDirectory(tmp_path), "<script>alert(1)</script>"
    run.write_config(load_config(GRPO))
    write(
        run.metrics_file, [{"step": 1, "reward": 0.5}, {"step": 1, "eval_reward": 0.25, "eval_loss": -0.25}]
    )
    prompts_shown = (markup, [{"role": "user", "content": markup}])
    write_rollouts(
        run, 1, [{"place": n, "prompt": p, "text": markup, "reward": 1} for n, p in enumerate(prompts_shown)]
    )
    page = write_report(tmp_path).read_text()
    assert page.count("&lt;script&gt;alert(1)") == 4 and markup not in page
    assert "Validation reward" in page and "<figcaption>reward</figcaption><div" in page
