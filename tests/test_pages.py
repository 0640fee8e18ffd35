"""The commands of the README and of each task's page run, and print what those pages show."""

import json
import re
import shlex

import pytest
from huggingface_hub import ModelCard

from launcher.config.hydra.compose import load_config
from launcher.config.hydra.layers import Composer
from launcher.config.parse import schema_keys
from launcher.storage.rundir import RunDirectory, read_records
from tests.models.zoo import load, save_model
from tests.pages import blocks, first_missing, run_page
from tests.support import ROOT, result, training_rows

README, DOCS = ROOT / "README.md", ROOT / "docs"
NARROW = "model.dim=16 model.layers=1 model.ffn_dim=16 train.seq_len=64 train.global_batch=4"

pytestmark = pytest.mark.usefixtures("no_gpus")


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """In place of the published model, which would need the network."""
    return f"model.path={save_model(tmp_path_factory.mktemp('model'), 'llama', max_position_embeddings=2048)}"


@pytest.mark.slow
def test_the_readme(tmp_path, tiny_model):
    """Its runs are meant to take minutes, so a copy of it has smaller ones."""
    steps, text = load_config(["recipe=demo"]).train.steps, README.read_text(encoding="utf-8")
    for words, smaller in {
        "scripts/demo": f"{ROOT}/scripts/demo train.steps=3 log.sample=5 {NARROW}",
        f"/{steps} ": "/3 ",
        f"step {steps}": "step 3",
        "train.stop_at=100": f"train.stop_at=2 train.steps=4 {NARROW}",
        "-m data=files": f"-m data=files train.steps=2 {NARROW}",
        "recipe=lora": f"recipe=lora {tiny_model} train.seq_len=32",
    }.items():
        assert words in text
        text = text.replace(words, smaller)
    (tmp_path / "page.md").write_text(text, encoding="utf-8")
    (tmp_path / "corpus.txt").write_text("The mesh decides where a run is computed.\n" * 200)
    (tmp_path / "chats.jsonl").write_text('{"prompt": "Hello.", "completion": "Hi."}\n' * 20)
    run_page(tmp_path / "page.md", tmp_path, env={"MESHLAUNCH_VENV": "none"})
    resumed = result(tmp_path / "runs/first")
    assert (resumed["status"], resumed["mesh"]["cp"]) == ("completed", 2)
    assert len((tmp_path / "sweeps/lr/summary.csv").read_text().splitlines()) == 3
    assert load(tmp_path / "out").config.model_type == "llama"


@pytest.mark.slow
def test_getting_started(tmp_path):
    run_page(DOCS / "getting-started.md", tmp_path)
    first, resumed = (
        {row["batch_id"]: row["loss"] for row in training_rows(tmp_path / "runs" / name)}
        for name in ("first", "mesh")
    )
    assert len(first) == 4 and resumed == pytest.approx(first, rel=1e-3)


@pytest.mark.slow
def test_pretraining(tmp_path):
    run_page(DOCS / "pretraining.md", tmp_path)
    assert len({str(start["mesh"]) for start in read_records(tmp_path / "runs/base/starts.jsonl")}) == 3
    assert load(tmp_path / "base").config.rope_parameters["rope_theta"] == 50000


@pytest.mark.slow
def test_from_a_data_file_through_sft_dpo_and_grpo_to_an_export(tmp_path, tiny_model):
    (tmp_path / "gsm8k").mkdir()  # in place of the hub's dataset
    (tmp_path / "gsm8k/README.md").write_text("---\nconfigs:\n- config_name: main\n---\n")
    for split, count in {"train": 1100, "test": 5}.items():
        problems = ({"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(count))
        (tmp_path / f"gsm8k/{split}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in problems))

    def smaller(command):
        command = command.replace("openai/gsm8k", "gsm8k").replace("train.epochs=3", "train.steps=2")
        return re.sub(r"recipe=(lora|distill)", rf"\g<0> {tiny_model}", command)

    for page in ("fine-tuning", "preferences", "rl", "distillation", "evaluation", "export"):
        run_page(DOCS / f"{page}.md", tmp_path, edit=smaller)
    assert training_rows(tmp_path / "runs/dpo")[-1]["reward_margin"] > 0
    assert len(RunDirectory(tmp_path / "runs/grpo").rollout_files()) == 5
    assert len((tmp_path / "valid.jsonl").read_text().splitlines()) == 100
    assert ModelCard.load(tmp_path / "final/README.md").text.count("### Stage") == 3
    assert load(tmp_path / "final").config.model_type == "llama"


@pytest.mark.slow
def test_comparing_runs(tmp_path):
    run_page(DOCS / "comparing.md", tmp_path)
    assert len((tmp_path / "sweeps/lr/settings.csv").read_text().splitlines()) == 3
    assert re.search(r"first blew up in\s+<\w+>layers\.2<", (tmp_path / "report.html").read_text())
    assert "meshlaunch" in ModelCard.load(tmp_path / "model/README.md").data.tags


@pytest.mark.slow
@pytest.mark.parametrize("page", ["meshes", "cluster", "extending"])
def test_the_opening_command(tmp_path, page):
    assert run_page(DOCS / f"{page}.md", tmp_path)


def commands_that_are_not_run():
    for page in sorted(DOCS.glob("*.md")):
        for block in blocks(page, "bash"):
            for command in block.commands:
                arguments = shlex.split(command.partition("-m launcher ")[2], comments=True)
                if arguments and all(
                    "=" in one and not one.startswith(("resume", "hydra")) for one in arguments
                ):
                    yield pytest.param(arguments, id=page.stem)


@pytest.mark.parametrize("arguments", list(commands_that_are_not_run()))
def test_the_commands_that_need_a_cluster_or_the_network_have_valid_keys(arguments):
    keys, groups = schema_keys(), Composer().options
    for name, _, value in (one.partition("=") for one in arguments):
        assert value in groups[name] if name in groups else ".".join(name.split(".")[:2]) in keys


def test_the_command_for_a_cluster_gives_the_mesh_that_the_page_names():
    (command,) = blocks(DOCS / "cluster.md", "bash")[0].commands
    config = load_config(shlex.split(command.partition(" -m launcher ")[2]))
    shape = config.mesh.fit(16, 8)
    assert f"`{shape.describe(config.mesh)} on 16 cuda ranks`" in (DOCS / "cluster.md").read_text("utf-8")


def test_blocks_are_cut_into_commands(tmp_path):
    script = "# a note\necho a \\\n  b\ncat <<'END'\n# c\n\nEND\n"
    page = tmp_path / "page.md"
    page.write_text(
        f"```sh\n{script}```\n```text\na b\n# c\n```\n```sh\ntrue\n```\n## Next\n```text\nd\n```\n"
    )
    assert run_page(page, tmp_path) == "a b\n# c\n\n"
    page.write_text("```sh\necho a\n```\nIt prints:\n```text\nb\n```\n")
    with pytest.raises(AssertionError, match=r"did not print\n *b"):
        run_page(page, tmp_path)


@pytest.mark.parametrize(
    ("shown", "missing"),
    [("step 1 loss 5.4 ...\n...\ndone", None), ("step 2 ...", "step 2 ..."), ("done\nstep ...", "step ...")],
)
def test_words_whole_numbers_and_their_order_count(shown, missing):
    assert first_missing(shown, "step  1  loss 1,234.5  lr 3e-04\nsaved\ndone\n") == missing
