"""A config that has no end, or an absurd size, is refused with the limit."""

import pytest

from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from tests.cli.support import store, write


def multiplying(first, each):
    lines = [f"  a{n}: &a{n} {each.replace('N', str(n - 1))}\n" for n in range(1, 30)]
    return f"vars:\n  a0: &a0 {first}\n{''.join(lines)}"


ENDLESS = {
    "cycle": ("vars: &a\n  b: *a\n", r"line 2: \*a is inside what it names"),
    "aliases": (multiplying("[1]", "[*aN, *aN, *aN]"), "aliases stand for more than 10,000 values"),
    "merges": (multiplying("{b: 1}", "{<<: [*aN, *aN, *aN]}"), "aliases stand for more than 10,000 values"),
    "depth": ("vars:\n  a: " + "[" * 100_000, "line 2: this nests more than 32 deep"),
    "depth by aliases": (multiplying("[1]", "[[*aN]]"), "nests more than 32 deep"),
}
INTERPOLATED = {
    "text": (multiplying("x", "${vars.aN}${vars.aN}") + "resume: ${vars.a29}", "more than 10,000 values"),
    "lists": (multiplying("x", "['${..aN}', '${..aN}']"), "more than 10,000 values"),
    "each other": ("vars:\n  a: ['${vars.b}']\n  b: ['${vars.a}']\n", "vars.a.0 -> vars.b.0 -> vars.a.0"),
    "defaults": ("defaults: [other]\nseed: 1\n", "its own `defaults` lead back"),
}


@pytest.mark.parametrize("case", ENDLESS | INTERPOLATED)
def test_a_file_without_end(tmp_path, case):
    text, message = (ENDLESS | INTERPOLATED)[case]
    write(tmp_path, {"my.yaml": text, "other.yaml": "defaults: [my]\nseed: 2\n"})
    with pytest.raises(UsageError, match=message):
        load_config([str(tmp_path / "my.yaml")])


@pytest.mark.parametrize("form", ["[f{0}, f{0}]", "[f{0}@a, f{0}@b]"])
def test_files_that_each_list_the_next_twice(tmp_path, form):
    files = {f"f{n}.yaml": f"defaults: {form.format(n + 1)}\n" for n in range(30)}
    write(tmp_path, files | {"f30.yaml": "seed: 1\n"})
    with pytest.raises(UsageError, match="`defaults` lists reach more than 500 entries"):
        load_config([str(tmp_path / "f0.yaml")])


@pytest.mark.parametrize("case", ENDLESS)
def test_a_stored_config_without_end(tmp_path, case):
    text, message = ENDLESS[case]
    resume = store(tmp_path)
    write(tmp_path, {"config.yaml": text})
    with pytest.raises(UsageError, match=message):
        load_config([resume])


def test_aliases_within_the_limit(tmp_path):
    write(tmp_path, {"my.yaml": "vars:\n  a: &a {b: [1, 2]}\n  c: {<<: *a, d: *a}\n"})
    assert load_config([str(tmp_path / "my.yaml")]).vars["c"] == {"b": [1, 2], "d": {"b": [1, 2]}}


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ("train.global_batch=1000000000", "262,144"),
        ("train.seq_len=1000000000", "16,777,216"),
        ("train.global_batch=100000 train.seq_len=100000", "268,435,456"),
        ("model.layers=1000000", "2,048"),
        ("model.dim=1000000", "65,536"),
        ("model.vocab_size=1000000000", "16,777,216"),
        ("model=hf model.path=a/b model.overrides.text_config.num_hidden_layers=1000000", "2,048"),
        ("run.nproc=100000", "1,024"),
        ("run.timeout=1e300", "1,000,000,000"),
        ("data.stream_lanes=1000000000", "65,536"),
        ("plan.world=1000000000", "1,048,576"),
        ("vars.a=" + "[" * 40 + "]" * 40, "32 deep"),
        ("vars.a=" + "[" * 900 + "]" * 900, "32 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_an_absurd_size(overrides, limit):
    with pytest.raises(UsageError, match=limit):
        load_config(overrides.split())
