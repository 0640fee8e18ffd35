"""Every key has a meaning, and docs/keys.md and `--help NAME` show what the schema holds."""

import re
import subprocess
from dataclasses import asdict

import pytest
import yaml

from launcher.cli.completion import complete
from launcher.cli.show import help_on
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.config.hydra.layers import Composer
from launcher.config.keys import Trait
from launcher.config.parse import flatten, schema_keys
from launcher.config.reference import ON_RESUME, all_keys, groups
from scripts.write_keys import PAGE, page
from tests.cli.support import without_torch, write
from tests.support import command, environment, launch


def keys_shown(*words):
    return re.findall(r"^(\S+)\n(?:    .*\n)*?    Type: ", help_on(list(words), {}), re.MULTILINE)


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run `python -m scripts.write_keys`."


def test_every_key_and_group_has_a_meaning_in_sentences():
    assert {name for name in all_keys() if "[]" not in name} == set(schema_keys())
    texts = {name: key.meaning for name, key in all_keys().items()}
    texts |= {name: group.summary for name, group in groups().items()}
    assert not [name for name, text in texts.items() if not re.fullmatch(r"[^a-z\s].+\.", text)]


def test_the_defaults_shown_are_those_of_a_run():
    config = flatten(asdict(load_config([]))) | {"optim.lr": None, "objective.beta": None}  # both derived
    for name in schema_keys():
        shown = re.sub(r".* \(\w+=\w+: (.*)\)", r"\1", all_keys()[name].default)
        assert load_value(shown, config[name]) == config[name], name


def load_value(text, like):
    """YAML reads 1e-08 as text, and has no tuples."""
    value = yaml.safe_load(text)
    if isinstance(like, float | tuple):
        return type(like)(value)
    return value


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("fsdp.reshard_after_forward", "bool | int (>= 1) | auto"),
        ("optim.betas", "[float (>= 0, < 1), float (>= 0, < 1)]"),
        ("run.timeout", "float (> 0, <= 1e9)"),
        ("run.nproc", "int (>= 1, <= 1024) | null"),
        ("callbacks", "list[text | mapping]"),
        ("optim.groups[].match", "text"),
    ],
)
def test_types_and_limits(name, shown):
    assert all_keys()[name].type == shown


def test_what_a_resume_does_is_told():
    told = {name: key.on_resume for name, key in all_keys().items()}
    assert (told["seed"], told["optim.lr"]) == (ON_RESUME[Trait.FIXED], "")
    assert "new phase" in told["train.seq_len"]
    assert "trust_code" in told["callbacks"] and "not inherited" in told["run.rewind"]
    untold = {Trait.WEIGHTS, Trait.QUIET, Trait.INCIDENTAL, Trait.PER_RUN, Trait.DERIVED}
    assert set(Trait) - untold == set(ON_RESUME), "Word the new trait in config/reference.py."


def test_the_presets_are_those_that_hydra_finds():
    presets = {
        name: sorted(p.name for p in group.presets) for name, group in groups().items() if group.presets
    }
    assert presets == {name: sorted(options) for name, options in Composer().options.items()}
    dpo = next(preset for preset in groups()["objective"].presets if preset.name == "dpo")
    assert dpo.settings == {"objective.name": "dpo"}


def test_help_on_a_group_or_a_key():
    assert keys_shown("offload") == ["offload.parameters", "offload.activations"]
    assert keys_shown("optim.lr", "seed") == ["optim.lr", "seed"]
    assert "optim.groups[].lr_scale" in keys_shown("optim.groups")
    assert "mesh=fsdp (the default)" in help_on(["mesh"], {})
    assert complete("meshlaunch --help optim.l") == ["optim.lr"]


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("gradient accumulation", "fsdp.accumulate"),
        ("gradient accumulation", "train.micro_batch"),
        ("activation checkpointing", "recompute.mode"),
        ("gradient_checkpointing", "recompute.mode"),
        ("zero", "mesh.shard"),
        ("Sequence Parallelism", "mesh.cp"),
        ("sequence parallelism", "mesh.tp"),
    ],
)
def test_the_words_of_the_field_find_their_key(words, key):
    assert key in keys_shown(*words.split())


@pytest.mark.parametrize(
    ("word", "cure"),
    [("optim.lrr", "did you mean optim.lr"), ("mseh", "did you mean mesh"), ("((", "--help")],
)
def test_an_unknown_name_gets_a_cure(word, cure):
    with pytest.raises(UsageError, match=cure):
        help_on([word], {})


def test_the_command_needs_no_torch_and_knows_your_options(tmp_path):
    write(tmp_path, {"mine/mesh/wide.yaml": "tp: 8"})
    arguments = ["--help", "plan", "mesh", "optim.lr=1", "--config-dir", "mine"]
    output = launch(*arguments, cwd=tmp_path, env=without_torch(tmp_path))
    assert "plan.world" in output and "launcher plan --help" in output
    assert "Your own options for mesh: wide" in output


def test_a_pager_may_quit():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command("--help", "model"), env=environment({}), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 0)
