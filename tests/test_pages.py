"""The commands of the README and of the getting-started page run, and print what those pages show."""

import shlex

import pytest

from launcher.config.hydra.compose import load_config
from tests.models.zoo import load, save_model
from tests.pages import blocks, first_missing, run_page
from tests.support import ROOT, result, training_rows

README, GETTING_STARTED = ROOT / "README.md", ROOT / "docs/getting-started.md"
NARROW = "model.dim=16 model.layers=1 model.ffn_dim=16 train.seq_len=64 train.global_batch=4"

pytestmark = pytest.mark.usefixtures("no_gpus")


@pytest.fixture(scope="module")
def tiny_lora(tmp_path_factory):
    """In place of the published model, which would need the network."""
    return f"recipe=lora model.path={save_model(tmp_path_factory.mktemp('model'), 'llama')}"


@pytest.mark.slow
def test_the_readme(tmp_path, tiny_lora):
    """Its runs are meant to take minutes, so a copy of it has smaller ones."""
    steps, text = load_config(["recipe=demo"]).train.steps, README.read_text(encoding="utf-8")
    for words, smaller in {
        "scripts/demo": f"{ROOT}/scripts/demo train.steps=3 log.sample=5 {NARROW}",
        f"/{steps} ": "/3 ",
        f"step {steps}": "step 3",
        "train.stop_at=100": f"train.stop_at=2 train.steps=4 {NARROW}",
        "-m data=files": f"-m data=files train.steps=2 {NARROW}",
        "recipe=lora": f"{tiny_lora} train.seq_len=32",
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
def test_getting_started(tmp_path, tiny_lora):
    run_page(GETTING_STARTED, tmp_path, edit=lambda command: command.replace("recipe=lora", tiny_lora))
    first, resumed = (
        {row["batch_id"]: row["loss"] for row in training_rows(tmp_path / "runs" / name)}
        for name in ("first", "mesh")
    )
    assert len(first) == 4 and resumed == pytest.approx(first, rel=1e-3)
    assert load(tmp_path / "out").config.model_type == "llama"


def test_the_command_for_a_cluster_gives_the_mesh_that_the_page_names():
    (command,) = blocks(GETTING_STARTED, "bash")[-1].commands
    config = load_config(shlex.split(command.partition(" -m launcher ")[2]))
    shape = config.mesh.fit(16, 8)
    assert f"`{shape.describe(config.mesh)} on 16 cuda ranks`" in GETTING_STARTED.read_text(encoding="utf-8")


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
