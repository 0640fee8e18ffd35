"""From overrides and YAML files to a Config."""

import re
import shutil
from dataclasses import asdict, replace

import pytest
import yaml

from launcher.common.errors import UsageError
from launcher.config.hydra import sources
from launcher.config.hydra.compose import compose_config, load_config, load_stored_config
from launcher.config.hydra.layers import Composer
from launcher.config.mesh import MeshShape
from launcher.config.parse import parse_config
from launcher.config.schema import Config
from launcher.storage.rundir import config_to_yaml
from tests.cli.support import store, write
from tests.support import ROOT


def test_the_default_options_agree_with_the_schema():
    config = load_config()
    assert replace(config, model=Config().model, optim=replace(config.optim, lr=None)) == Config()


def test_every_option_that_needs_no_path_composes_and_reads_back():
    composer = Composer()
    for group in composer.options.keys() - {"data", "recipe", "model"}:
        target = {"custom": [f"{group}.target=my.code"], "distill": ["teacher.path=a/b"]}
        target["grpo"] = ["objective.rewards=[regex]", "rollout.max_tokens=8"]
        configs = [
            compose_config(composer, [f"{group}={name}", *target.get(name, ())])
            for name in composer.options[group]
        ]
        assert len({config_to_yaml(config) for config in configs}) == len(configs) > 1
        assert all(parse_config(yaml.safe_load(config_to_yaml(config))) == config for config in configs)


def test_mesh_presets_fit_themselves_and_keep_what_the_user_sets():
    assert load_config(["mesh=hsdp_cp"]).mesh.fit(8) == MeshShape(replicate=2, shard=2, cp=2)
    assert load_config(["mesh.cp=4", "mesh=ddp"]).mesh.fit(8) == MeshShape(replicate=2, cp=4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "did you mean optim.lr?"),
        ("lr=1", "did you mean optim.lr?"),
        ("msh=fsdp", "did you mean mesh?"),
        ("checkpointing=full", "Did you mean recompute=full?"),
        ("mesh=hsdpp", "Did you mean mesh=hsdp?"),
        ("train.steps=0", "a whole number (at least 1)"),
        ("train.steps=true", "a whole number"),
        ("train.steps=2.5", "a whole number"),
        ("optim.lr=nan", "a number (at least 0)"),
        ("mesh.cp_method=star", "ring or ulysses"),
        ("optim.betas=[0.9,2]", "less than 1"),
        ("optim.lr=1,2", "add -m"),
        ("train=3", "train is a section"),
        ("seed=${nowhere}", "'nowhere' not found"),
        ("seed=(", "cannot be read"),
        ("data.mix=[{path:a,wieght:2}]", "wieght"),
        ("profile.memory=true", "add profile.start"),
        ("resume=nowhere", "nowhere is not a folder"),
    ],
)
def test_a_mistake_names_its_cure(override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config([override])


@pytest.mark.parametrize("text", ["lr=1e-3,b=2", "données (2)", "a~x", "007", "1e3", "it's", "a\\b", "[a] b"])
def test_text_needs_no_inner_quotes(text):
    assert load_config([f"run.dir={text}"]).run.dir == text


def test_mappings_lists_and_interpolations():
    config = load_config(
        [
            "model=llama3_1b",
            "model.rope_scaling={rope_type:linear,factor:2}",
            "data=files",
            "data.mix=[{path:a,weight:3},{path:b}]",
            "precision=BF16",
            "eval.every=${train.steps}",
            "+train.steps=1e3",
        ]
    )
    assert config.model.rope_scaling == {"rope_type": "linear", "factor": 2}
    assert [(part.path, part.weight) for part in config.data.mix] == [("a", 3), ("b", 1)]
    assert (config.precision.param_dtype, config.eval.every) == ("bf16", 1000)


def test_paths_that_exist_become_absolute_and_hub_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"texts/a.txt": "a"}))
    monkeypatch.setenv("HOME", str(tmp_path))
    paths = ["data.path=texts/*.txt", "data.eval_path=~/texts", "data.tokenizer=owner/name"]
    data = load_config(["data=files", *paths]).data
    assert (data.path, data.eval_path) == (f"{tmp_path}/texts/*.txt", f"{tmp_path}/texts")
    assert data.tokenizer == "owner/name"
    assert load_config(["run.dir=~no such user"]).run.dir == f"{tmp_path}/~no such user"


RECIPE = (
    "# Mine.\n# @package _global_\ndefaults:\n  - override /mesh: ddp\nmesh:\n  cp: 2\noptim:\n  lr: 1e-4\n"
)


@pytest.mark.parametrize(
    "files",
    [
        {"recipe/mine.yaml": RECIPE},
        {"recipes/Mine.yml": RECIPE.replace("# @package _global_\n", "")},
        {"recipe/mine.yaml": RECIPE.replace("\n", "\r\n").encode("utf-8-sig")},
        {"recipe/mine.yaml": RECIPE.encode("utf-16"), "config.yaml": "unrelated: 1\n"},
    ],
)
def test_a_users_recipe_however_it_was_saved(tmp_path, files):
    expected = load_config(["mesh=ddp", "mesh.cp=2", "optim.lr=1e-4", "run.recipe=mine"])
    assert load_config(["recipe=mine"], config_dir=write(tmp_path, files)) == expected


def test_the_command_line_wins_over_a_recipe(tmp_path):
    write(tmp_path, {"recipe/mine.yaml": RECIPE})
    config = load_config(["mesh=fsdp", "optim.lr=0.5", "recipe=mine"], config_dir=tmp_path)
    assert config == load_config(["optim.lr=0.5", "run.recipe=mine"])


def test_a_users_option_wins_over_ours_and_a_users_group_needs_no_plus(tmp_path):
    write(tmp_path, {"model/tiny.yaml": "dim: 24\n", "site/lab.yaml": "# @package _global_\nseed: 7\n"})
    config = load_config(["site=lab"], config_dir=tmp_path)
    assert (config.model.dim, config.seed) == (24, 7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("optim:\n\tlr: 1\n", "line 2: YAML does not allow a tab"),
        ("seed: 1\nseed: 2\n", "duplicate key seed"),
        ("# caf\xe9\n".encode("cp1252"), "line 1: this is not UTF-8"),
        ("optim:\n  lr:\xa01\n  eps: 1\n", "line 2: YAML does not allow a no-break space"),
        ("defaults:\n  - mesh:\xa0hsdp\n", "line 2: YAML does not allow a no-break space"),
        ("", "is empty"),
        ("- seed\n", "holds a list"),
        ("optim.lr: 1\n", "nest it"),
        ("optim:\n  rate: 1\n", "optim.rate is not a config key"),
        ("mesh: hsdp\n", "- override /mesh: hsdp"),
        ("defaults:\n  - override /mesh: ring\n", "Could not find 'mesh/ring'"),
    ],
)
def test_a_mistake_in_a_users_file(tmp_path, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load_config(["recipe=mine"], config_dir=write(tmp_path, {"recipe/mine.yaml": content}))


def test_a_resume_keeps_the_run_and_drops_what_belonged_to_one_start(tmp_path):
    kept = ["model=small", "optim=muon", "mesh=hsdp_cp", "run.nproc=4", "train.init_from=elsewhere"]
    dropped = ["train.stop_at=3", "run.dir=old", "run.trust_code=true"]
    resume = store(tmp_path, *kept, *dropped)
    assert load_config([resume]) == replace(load_config(kept), resume=str(tmp_path))
    assert load_stored_config(tmp_path).run.nproc is None


def test_an_option_given_to_a_resume_replaces_that_choice_alone(tmp_path):
    resume = store(tmp_path, "mesh=hsdp_cp", "precision=fp8", "schedule.warmup=3")
    changes = ["mesh=ddp", "precision=fp32", "schedule=wsd"]
    expected = load_config([*changes, "schedule.warmup=3"])
    assert load_config([resume, *changes]) == replace(expected, resume=str(tmp_path))


def test_stored_degrees_relax_and_restated_ones_do_not(tmp_path, capsys, monkeypatch):
    resume = store(tmp_path, "mesh.shard=2", "mesh.cp=4", "run.nproc=8")
    assert load_config([resume, "run.nproc=3"]).mesh.fit(3) == MeshShape(shard=3)
    assert "mesh.shard=2, mesh.cp=4 does not fit" in capsys.readouterr().err
    with pytest.raises(UsageError, match="does not divide"):
        load_config([resume, "run.nproc=3", "mesh.cp=4"]).mesh.fit(3)
    monkeypatch.setenv("WORLD_SIZE", "16")
    config = load_config([resume])
    assert (config.run.nproc, config.mesh.fit(16).size) == (None, 16)


def test_a_stored_config_is_never_interpolated(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    for text in ("${oc.env:TOKEN}", "\\${oc.env:TOKEN}", "${"):
        stored = asdict(load_config())
        stored["logger"]["project"] = text
        write(tmp_path, {"config.yaml": yaml.safe_dump(stored)})
        logger = load_config([f"resume={tmp_path}", "logger.group=${logger.project}"]).logger
        assert logger.project == logger.group == text


@pytest.mark.parametrize(
    "code",
    [
        ["fsdp.shard_dim=theirs.place"],
        ["callbacks=[theirs.Watch]"],
        ["optim=custom", "optim.target=theirs.Lion"],
    ],
)
def test_a_stored_import_path_needs_consent(tmp_path, code):
    resume = store(tmp_path, *code, "run.trust_code=true")
    with pytest.raises(UsageError, match=r"run\.trust_code=true"):
        load_config([resume])
    expected = replace(load_config(code), resume=str(tmp_path))
    assert load_config([resume, code[-1]]) == expected
    assert replace(load_config([resume, "run.trust_code=true"]), run=expected.run) == expected


def test_an_edit_to_a_packaged_file_shows_in_the_next_config(tmp_path, monkeypatch):
    for name in ("conf", "models", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.setattr(sources, "_CONF", tmp_path / "conf")
    for layers in (3, 11):
        write(tmp_path, {"models/tiny.yaml": f"layers: {layers}\n"})
        assert load_config().model.layers == layers


def test_a_defaults_list_may_interpolate_another_choice(tmp_path):
    files = {"recipe/mine.yaml": "defaults:\n  - /site: ${recipe}\n  - _self_\n"}
    files |= {"site/mine.yaml": "# @package _global_\nseed: 7\n"}
    assert load_config(["recipe=mine"], config_dir=write(tmp_path, files)).seed == 7
