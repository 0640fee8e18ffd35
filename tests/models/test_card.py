"""The model card of an export."""

import re
import shutil

import pytest
from huggingface_hub import ModelCard

import launcher
from tests.models.zoo import save_model
from tests.preferences.support import pairs, write
from tests.support import result
from tests.train.runs import attempt

BASE_CARD = "---\nlicense: other\nlicense_name: some-terms\nbase_model: owner/base\n---\n# The base\n"
SHORT = "train.steps=2 train.global_batch=2 train.seq_len=60 run.device=cpu data=files"


def trained(line, *more):
    attempt(launcher.Trainer(launcher.load_config([*f"{SHORT} {line}".split(), *more])).run)


@pytest.fixture(scope="module")
def root(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    save_model(root / "base", "llama")
    (root / "base/README.md").write_text(BASE_CARD)
    odd = write(root / "a`b|<img src=x>.jsonl", pairs(40))
    trained(
        f"model=hf model.path={root}/base lora.rank=2 run.dir={root}/sft vars.token=hf_secretsecret", *corpus
    )
    trained(
        f"train.init_from={root}/sft objective=dpo train.seq_len=64 data.eval_fraction=0.2",
        f"data.path={odd}",
        f"run.dir={root}/<b>dpo",
    )
    return root


def test_it_names_the_base_its_licence_the_stages_and_the_scores_and_nothing_private(root, tmp_path):
    folder = launcher.export(root / "<b>dpo", tmp_path / "out")
    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == (
        "owner/base",
        "other",
        "some-terms",
    )
    assert (folder / "BASE_MODEL_README.md").read_text() == BASE_CARD and card.data.tags == [
        "meshlaunch",
        "dpo",
    ]
    assert re.findall("### (.*)", card.text) == ["Stage 1: next-token prediction", "Stage 2: DPO"]
    assert (
        "`train.jsonl`" in card.text
        and f"| `eval_loss` | {result(root / '<b>dpo')['eval_loss']:.5g} |" in card.text
    )
    assert not re.search("private|/tmp|secret", str(card))

    from markdown_it import MarkdownIt

    page = MarkdownIt().enable("table").render(card.text)
    assert "<img" not in page and "<b>" not in page and "&lt;img src=x&gt;.jsonl</code></td>" in page


@pytest.mark.parametrize("adapter", [False, True])
def test_its_code_loads_the_export(root, tmp_path, monkeypatch, capsys, adapter):
    monkeypatch.chdir(launcher.export(root / "sft", tmp_path / "out", adapter=adapter))
    exec(ModelCard.load("README.md").text.partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.startswith("Once upon a time")


def test_a_stage_whose_source_is_gone_says_so(root, corpus, tmp_path):
    source = shutil.copytree(root / "sft", tmp_path / "earlier")
    trained(f"train.init_from={source} run.dir={tmp_path}/later", *corpus)
    shutil.rmtree(source)
    card = ModelCard.load(launcher.export(tmp_path / "later", tmp_path / "out") / "README.md")
    assert "the run `earlier`" in card.text and card.data.license == "other"
