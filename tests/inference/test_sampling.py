"""`launcher.load`, `generate` and `chat` with runs and models, against transformers."""

import io
import json
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

import launcher
from launcher.cli.subcommands import SUBCOMMANDS
from launcher.generation.drawing import Draw, truncate
from tests.forked import run_forked
from tests.models.zoo import save_model
from tests.ranks import on_ranks
from tests.support import launch

CPU = ["run.device=cpu"]
PROMPTS = ["mesh ra", "s", "ring step loss token row sh", "token tok", "mesh ra"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def model(trained):
    return launcher.load(trained[0], CPU)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """The folder of a published model with a chat template."""
    return save_model(
        tmp_path_factory.mktemp("models") / "qwen2",
        "qwen2",
        vocab_size=257,
        initializer_range=0.3,
        max_position_embeddings=256,
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.7), (20, 0.5), (500, 1e-9)])
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = 2 * torch.randn(30, 100, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 100)(None, logits))
    assert torch.equal(truncate(logits, top_k, top_p), expected)


def test_log_probabilities_are_those_of_transformers_at_the_temperature(model, trained):
    theirs = AutoModelForCausalLM.from_pretrained(trained[1])
    groups = model.sample(PROMPTS, samples=3, max_tokens=40, temperature=1.3, top_k=4)
    assert {one.finish_reason for group in groups for one in group} == {"stop", "length"}
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            ids = torch.tensor(completion.token_ids)
            logits = theirs(torch.tensor([[*prompt.encode(), *ids]])).logits[0, len(prompt) - 1 : -1]
            expected = (logits / 1.3).log_softmax(1).gather(1, ids[:, None])[:, 0]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert (logits.topk(4).indices == ids[:, None]).any(1).all()
            assert (ids[-1] == 256) == (completion.finish_reason == "stop")


def test_first_tokens_follow_the_models_distribution(model, trained):
    logits = AutoModelForCausalLM.from_pretrained(trained[1])(torch.tensor([list(b"mesh ")])).logits[0, -1]
    (group,) = model.sample(["mesh "], samples=2000, max_tokens=1, temperature=1)
    shares = torch.tensor([one.token_ids[0] for one in group]).bincount(minlength=len(logits)) / len(group)
    assert (shares - logits.softmax(0)).abs().max() < 0.035


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "qwen3_5_text"])
def test_samples_do_not_depend_on_which_sequences_share_a_batch(kind, tmp_path):
    """Requests end at different times, so that waiting ones join a batch that is under way."""
    folder, found = save_model(tmp_path / kind, kind), []
    for batch in (1, 4):
        loaded = launcher.load(folder, [*CPU, f"eval.batch={batch}"])
        with mock.patch.object(loaded.tokenizer, "stop_ids", list(range(0, 256, 6))):
            del loaded.sampler
            groups = loaded.sample(PROMPTS, samples=2, max_tokens=9)
        found.append([one.token_ids for group in groups for one in group])
    assert found[0] == found[1]
    assert len({len(ids) for ids in found[0]}) > 2
    assert len(set(map(tuple, found[0]))) >= 9  # also those of one prompt, and of two equal prompts


def test_a_groups_prompt_is_computed_once_and_finished_sequences_are_replaced(trained):
    model, shapes = launcher.load(trained[0], [*CPU, "eval.batch=8"]), []
    model.sampler.predictor.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    prompts = [f"mesh {'row ' * n}" for n in range(6)]
    lengths = [
        len(one.token_ids) for group in model.sample(prompts, samples=2, max_tokens=50) for one in group
    ]
    assert sum(width for _, width in shapes if width > 1) == sum(len(prompt) - 1 for prompt in prompts)
    sizes = [rows for rows, width in shapes if width == 1]
    assert sum(sizes) == sum(lengths) and sizes == sorted(sizes, reverse=True) and sizes[0] == 8


def test_draws_follow_the_distribution_over_many_blocks_and_resist_rounding():
    logits, count = torch.randn(700, generator=torch.Generator().manual_seed(0)), 20_000
    draw, logits = Draw(700, 1.0, 0, 1.0), logits.expand(count, -1)
    for keys, numbers in (
        (torch.arange(count), torch.zeros(count).long()),
        (torch.tensor([7]), torch.arange(count)),
    ):
        tokens, _, entropies = draw(logits, keys, numbers)
        expected = count * logits[0].softmax(0)
        assert (
            560 < ((tokens.bincount(minlength=700) - expected).square() / expected).sum() < 840
        )  # χ², ±3.7σ
    assert entropies[0] == pytest.approx(torch.distributions.Categorical(logits=logits[0]).entropy())
    assert (draw(logits + 1e-4 * logits.roll(1, 1), keys, numbers)[0] != tokens).sum() < 10


def test_a_stop_string_ends_the_text_before_it_also_in_a_stream(model):
    seed = next(seed for seed in range(20) if len(model.generate("mesh", seed=seed)) > 16)
    options = {"max_tokens": 60, "seed": seed}
    full = model.generate("mesh", **options)
    stop = full[12:16]
    ((stopped,),) = model.sample(["mesh"], stop=["never", stop], **options)
    assert (stopped.text, stopped.finish_reason) == (full[: full.index(stop)], "stop")
    assert len(stopped.token_ids) == len(stopped.text) + len(stop)
    pieces = list(model.stream("mesh", stop=stop, **options))
    assert "".join(pieces) == stopped.text and len(pieces) > 1
    assert "".join(model.stream("mesh", **options)) == full


def test_the_result_has_the_shape_of_the_prompts(model):
    one = model.generate("mesh", max_tokens=9)
    assert model.generate(["mesh"], max_tokens=9) == [one]
    assert model.generate("mesh", max_tokens=9, samples=2)[0] == one
    assert [len(texts) for texts in model.generate(["mesh", CHAT], max_tokens=2, samples=3)] == [3, 3]
    assert model.generate([]) == [] and model.generate("mesh", max_tokens=0) == ""


def test_an_export_generates_and_scores_as_its_run(trained, corpus):
    run, export = trained
    assert launcher.generate(export, "mesh", CPU, max_tokens=30) == launcher.generate(
        run, "mesh", CPU, max_tokens=30
    )
    words = [*CPU, *corpus, "train.seq_len=96", "precision=fp32", "eval.max_length=96"]
    (losses,) = on_ranks(1, _evaluate_each, trained, words)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    with pytest.raises(launcher.UsageError, match="has no data"):
        launcher.evaluate(export)


def _evaluate_each(world, folders, words):
    return [launcher.evaluate(folder, words)["eval_loss"] for folder in folders]


def _greedy_answer(folder, messages, tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    written = AutoModelForCausalLM.from_pretrained(folder).generate(
        ids, max_new_tokens=tokens, do_sample=False
    )
    return bytes(token for token in written[0, ids.shape[1] :] if token < 256).decode(errors="replace")


def test_messages_and_a_chat_models_text_go_through_its_template(chat_model):
    greedy = {"max_tokens": 8, "temperature": 0}
    assert launcher.generate(chat_model, CHAT, CPU, **greedy) == _greedy_answer(chat_model, CHAT, 8)
    assert launcher.generate(chat_model, "Why?", CPU, **greedy) == _greedy_answer(chat_model, CHAT[1:], 8)
    assert launcher.load(chat_model, CPU, raw=True).encode("Why?") == list(b"Why?")


def _chat(world, folder, lines):
    arguments = [str(folder), *CPU, "--system", "Be brief.", "--temperature", "0", "--max-tokens", "5"]
    with mock.patch("sys.stdin", io.StringIO(lines)), mock.patch("sys.stdout", io.StringIO()) as output:
        SUBCOMMANDS["chat"]("chat", arguments)
    return output.getvalue()


def test_chat_remembers_earlier_turns(chat_model):
    first = _greedy_answer(chat_model, CHAT, 5)
    history = [*CHAT, {"role": "assistant", "content": first}, {"role": "user", "content": "And?"}]
    (output,) = on_ranks(1, _chat, chat_model, "Why?\n\nAnd?\n")
    assert output == f"{first}\n{_greedy_answer(chat_model, history, 5)}\n"


def test_the_command_samples_from_a_hub_model(trained, hub, tmp_path, model):
    hub.push("team/tiny", {file.name: file.read_bytes() for file in trained[1].iterdir()})
    (tmp_path / "prompts.txt").write_text("mesh\nring\n")
    flags = ["--samples", 2, "--top-p", 0.9, "--top-k", 9, "--stop", "ow", "--stop", "nk", "--max-tokens", 30]
    environment = {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path / "home")}
    launch(
        "generate",
        "team/tiny",
        "--prompts",
        "prompts.txt",
        "--out",
        "out.jsonl",
        *flags,
        *CPU,
        cwd=tmp_path,
        env=environment,
    )
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = model.generate(
        ["mesh", "ring"], samples=2, top_p=0.9, top_k=9, stop=["ow", "nk"], max_tokens=30
    )
    assert [record["generated"] for record in records] == [*expected[0], *expected[1]]
    assert [(record["prompt"], record["sample"]) for record in records][1:3] == [("mesh", 1), ("ring", 0)]


def test_a_loaded_model_outlives_its_folder(trained, tmp_path, model):
    loaded = launcher.load(shutil.copytree(trained[0], tmp_path / "run"), CPU)
    shutil.rmtree(tmp_path / "run")
    assert loaded.generate("mesh") == model.generate("mesh")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"top_p": 0}, "top_p is 0"),
        ("a", {"samples": 0}, "samples is 0"),
        ("a", {"stop": [""]}, "not empty"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        (CHAT[0], {}, "is a dict"),
        ([7], {}, "give a text or a list of messages"),
        ([*CHAT, {"role": "assistant", "content": "So."}], {}, "ends with the assistant's turn"),
        ([{"role": "user"}], {}, "chat cannot be used"),
    ],
)
def test_what_cannot_be_sampled_is_refused(model, prompt, options, message):
    with pytest.raises(launcher.UsageError, match=message):
        model.generate(prompt, **options)


def test_chat_refuses_a_run_that_never_saw_one_and_best_a_model(trained):
    assert "use generate" in run_forked("chat", trained[0], *CPU, status=2)
    assert "name a RUN_DIR" in run_forked("generate", trained[1], "a", "--best", status=2)
