"""Starting from a run equals starting from its export, over a generated set of runs."""

import os
import random
import shutil
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, product

import pytest
from safetensors.torch import load_file

import launcher
from launcher.common.errors import UsageError
from tests.models.zoo import save_model
from tests.ranks import on_ranks
from tests.stages.support import SHORT, read_json, train, write_data
from tests.support import training_rows

pytestmark = pytest.mark.slow

TINY = "model=tiny model.dim=16 model.layers=2 model.ffn_dim=32"
# For each base: how a run names it, and the code that its export is opened with.
BASES = {
    "built-in": (TINY, "llama"),
    "untied": ("model=hf model.path=llama", "hf"),
    "tied": ("model=llama model.path=qwen2", "llama"),
    "experts": ("model=hf model.path=deepseek_v3", "hf"),
}
FIRST_FORMS = {
    "full": "",
    "lora": "lora.rank=2 lora.alpha=6",
    "lora with its ends": "lora.rank=2 lora.modules_to_save=[embed_tokens] lora.targets=[o_proj,lm_head]",
}
SECOND_FORMS = {"full": "", "lora": "lora.rank=3"}
TOKENS = ["data.chat_template=chatml", "data.special_tokens=[mesh]", "data.chat_template=own.jinja"]
SECOND_STAGES = [
    "recipe=sft data.path=chats.jsonl",
    "recipe=dpo data.path=pairs.jsonl train.seq_len=160",
    "recipe=sft data.path=chats.jsonl data.special_tokens=[ring]",
    "recipe=sft data.path=chats.jsonl data.chat_template=chatml model.rope_theta=700",
]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"


@dataclass(frozen=True)
class Case:
    name: str
    first: str
    second: str
    kind: str


def generate_cases(seed=0, count=6):
    """Take every pair of forms, and draw the rest."""
    rng = random.Random(seed)

    def shuffled(options):
        return cycle(rng.sample(list(options), len(options)))

    bases, tokens = shuffled(BASES), shuffled(TOKENS)
    for first, second in islice(cycle(product(FIRST_FORMS, SECOND_FORMS)), count):
        base = next(bases)
        rope, mesh = rng.choice(["", "model.rope_theta=300"]), rng.choice(["fsdp", "ddp", "fsdp_cp"])
        yield Case(
            f"{base}, {first} to {second}",
            f"{BASES[base][0]} {FIRST_FORMS[first]} {next(tokens)} {rope} data=files data.path=chats.jsonl",
            f"{rng.choice(SECOND_STAGES)} {SECOND_FORMS[second]} mesh={mesh}",
            BASES[base][1],
        )


CASES = list(generate_cases())


def _start_both_ways(world, folder):
    os.chdir(folder)
    outcomes = []
    for number, case in enumerate(CASES):
        outcomes.append([train(SHORT, case.first, "optim.lr=0.02", f"run.dir={number}/first")])
        world.run_on_rank0(partial(launcher.export, f"{number}/first", f"{number}/export"))
        second = f"{SHORT} {case.second} optim.lr=0.003"
        exported = f"model={case.kind} model.path={number}/export"
        outcomes[-1].append(train(second, exported, f"run.dir={number}/of_export"))
        stage = f"{second} train.init_from={number}/first run.dir={number}/of_run"
        outcomes[-1].append(train(stage, "train.stop_at=2"))
        world.run_on_rank0(partial(shutil.move, f"{number}/first", f"{number}/moved"))
        outcomes[-1].append(train(stage))  # the same command, once its source is gone
    return outcomes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    write_data(folder)
    (folder / "own.jinja").write_text(TEMPLATE)
    for kind in ("llama", "qwen2", "deepseek_v3"):
        save_model(folder / kind, kind)
    return folder


@pytest.fixture(scope="module")
def outcomes(folder):
    return on_ranks(2, _start_both_ways, folder, device="cpu")[0]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case.name for case in CASES])
def test_a_stage_from_a_run_equals_one_from_its_export(folder, outcomes, number):
    assert [str(outcome.value) for outcome in outcomes[number] if isinstance(outcome.value, Exception)] == []
    of_run, of_export = (training_rows(folder / str(number) / name) for name in ("of_run", "of_export"))
    assert [row["batch_id"] for row in of_run] == [row["batch_id"] for row in of_export]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in of_run] == pytest.approx([row[name] for row in of_export], rel=2e-4)


def test_lora_on_a_run_exports_as_lora_on_its_export_does(folder, outcomes, tmp_path):
    number = next(n for n, case in enumerate(CASES) if case.name.endswith("its ends to lora"))
    exports = [
        launcher.export(folder / str(number) / name, tmp_path / name) for name in ("of_run", "of_export")
    ]
    ours, theirs = (load_file(next(export.glob("*.safetensors"))) for export in exports)
    assert ours.keys() == theirs.keys()
    assert all(ours[key].allclose(theirs[key], atol=1e-4) for key in ours)
    assert read_json(exports[0] / "tokenizer.json") == read_json(exports[1] / "tokenizer.json")
    with pytest.raises(UsageError, match=r"export it merged|pretrained model\.path"):
        launcher.export(folder / str(number) / "of_run", tmp_path / "adapter", adapter=True)
