"""What release d7c7cb6 stored and documented still works. store_d7c7cb6.py says how it was made."""

import json
import shutil

import pytest

import launcher
from launcher.data.cache import Cache
from launcher.data.cache.store import prune
from launcher.storage.lock import Lease
from launcher.storage.results import read_task_records
from launcher.storage.rundir import RunDirectory
from tests.forked import run_forked
from tests.released import observe, support
from tests.released import observe_d7c7cb6 as stored
from tests.released.support import STORED_D7C7CB6, differences, inside
from tests.released.test_interface import as_stored, check_signatures, settings_now, with_intended_changes


def expected(name):
    return support.expected(name, STORED_D7C7CB6)


def copy_stored(tmp_path_factory):
    return support.copy_stored(tmp_path_factory, STORED_D7C7CB6)


def _each(function, names):
    observe.RUNS = stored.RUNS
    return support.observe_each(function, names)


def _open_and_resume():
    return {
        "previews": _each(stored.previewed, expected("previews")),
        "opened": _each(observe.opened, stored.SCORABLE),
        "resumed": _each(observe.resumed, reversed(stored.RUNS)),
    }


def _repeat(name):
    launcher.Trainer(
        launcher.load_config(stored.command(name, "run.nproc=null", "mesh=fsdp", "run.device=cpu"))
    ).run()
    return {"metrics": observe.metrics(name)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_stored(tmp_path_factory)


@pytest.fixture(scope="module")
def seen(folder):
    return inside(folder, _open_and_resume)


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    return inside(copy_stored(tmp_path_factory), _each, _repeat, list(reversed(stored.COMMANDS)))


@pytest.mark.parametrize("name", stored.SCORABLE)
def test_a_run_evaluates_samples_and_exports_as_it_did(seen, name):
    then = expected(name)["opened"]
    if name == "balanced":  # corrected: engines ignore an MoE's tie
        then["export"]["config.json"]["tie_word_embeddings"] = False
    assert not differences(seen["opened"][name], then)


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_resumes_as_it_did(seen, name):
    assert not differences(seen["resumed"][name], expected(name)["resumed"])


@pytest.mark.parametrize("name", stored.COMMANDS)
def test_its_first_command_continues_a_run_with_the_defaults_that_it_began_with(repeated, name):
    assert not differences(repeated[name], {"metrics": expected(name)["resumed"]["metrics"]})


@pytest.mark.usefixtures("seen")
def test_cached_text_is_not_tokenised_again_and_the_cache_can_be_pruned(folder):
    assert any(file.stat().st_nlink > 1 for file in folder.glob("cache/*/tokens/*/tokens.bin"))
    cache = Cache(str(folder / "cache"))
    assert list(prune(cache, 0)) and not list(folder.glob("cache/*/*/*/sizes.json"))


def test_previews_are_as_they_were(seen, folder):
    now = json.loads(json.dumps(seen["previews"]).replace(str(folder), "/tmp/run/stored"))
    assert not differences(now, expected("previews"))


def test_the_scores_of_benchmarks_are_read_and_a_released_lease_is_free(folder):
    run = RunDirectory(folder / "scored")
    (stored_record,) = map(json.loads, run.tasks_file.read_text().splitlines())
    (record,) = read_task_records(run)
    assert record.metrics()["task/words/bits_per_byte"] == stored_record["scores"][0]["value"]

    lease = Lease(run.path)
    lease.acquire(0)
    lease.release()
    assert lease.number == 2


def test_a_sweep_continues_with_the_settings_that_it_began_with(tmp_path_factory, monkeypatch):
    folder = copy_stored(tmp_path_factory)
    monkeypatch.chdir(folder)
    manifest = folder / "sweep/sweep.json"  # a job is known by the absolute path of its data, among the rest
    manifest.write_text(manifest.read_text().replace("/tmp/run/stored", str(folder)))

    run_forked(*stored.SWEEP, "run.device=cpu")  # without the first command's checkpointing.keep=0
    assert not differences(observe.swept(), expected("sweep"))
    steps = int(expected("sweep")["table"][0][3])
    assert list(RunDirectory("sweep/seed-1").checkpoints()) == list(range(1, steps + 1))


def test_a_copy_of_a_stored_config_still_names_a_run(tmp_path):
    copy = shutil.copy(STORED_D7C7CB6 / "truncated/config.yaml", tmp_path / "mine.yaml")
    assert launcher.load_config([str(copy), "run.dir=null"]).data.overlong == "truncate"


def test_calls_and_flags_that_were_valid_still_are(folder):
    released = expected("interface")
    check_signatures(released["signatures"])
    now = inside(folder, _flags, list(released["flags"]))
    assert not [(verb, flag) for verb in now for flag in released["flags"][verb] if flag not in now[verb]]


def _flags(verbs):
    return {verb: observe.flags(*verb.split()) for verb in verbs}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["options", "commands"])
def test_options_and_documented_commands_give_the_configs_that_they_gave(tmp_path_factory, monkeypatch, kind):
    monkeypatch.chdir(copy_stored(tmp_path_factory))
    released, found = expected("interface"), []
    for line, changes in released[kind].items():
        then = released["defaults"] | changes
        now = {key: as_stored(value) for key, value in settings_now(line, then).items()}
        found += differences(now, with_intended_changes(line, then), 0, line)
    assert not found
