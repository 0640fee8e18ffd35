"""Opening someone else's run is safe, and nothing leaks."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from launcher.common.errors import UsageError
from launcher.storage.rundir import RunDirectory, read_stored_config
from tests.forked import run_forked
from tests.stages.support import train
from tests.support import QUICK, environment, launch

TRAP = "open('executed', 'a').write(__name__)\n"
TOKEN = "hf_" + "aB3" * 12


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [["-m", "launcher"], ["-P", "-c", "from launcher.cli.main import main; main()"]]
)
def test_only_what_the_user_names_is_imported_from_the_current_folder(folder, corpus, start):
    for name in ("triton", "optional_package", "yaml", "logging"):
        Path(f"{name}.py").write_text(TRAP)
    Path("beside.py").write_text("VALUE = 7\n")
    Path("mine.py").write_text(
        "from launcher.config import model\n"
        "def note(loop, result):\n"
        "    import beside\n"
        '    exec(\'find_spec("optional_package") and __import__("optional_package")\', vars(model))\n'
        "    loop.log(value=beside.VALUE)\n"
    )
    words = [*QUICK, *corpus, "train.steps=1", "callbacks=[mine.note]", "run.device=cpu"]
    done = subprocess.run(
        [sys.executable, *start, *words], env=environment({}), capture_output=True, text=True, timeout=200
    )
    assert "value 7" in done.stdout, done.stderr
    assert not Path("executed").exists()


def test_a_stored_logger_needs_consent_unless_the_user_began_the_run_here(corpus):
    # In a process of its own: wandb would leave its service in the environment of every later test.
    run_forked(*QUICK, *corpus, "logger=wandb", "logger.entity=lab", "train.steps=1", "run.dir=mine")
    assert launcher.load_config(["resume=mine"]).logger.name == "wandb"
    shutil.copytree("mine", "downloaded")
    for words in ("resume=downloaded", "run.dir=downloaded", "train.init_from=downloaded"):
        with pytest.raises(UsageError, match=r"add logger=wandb logger\.entity=lab; or add logger=none"):
            launcher.load_config([words])
    with pytest.raises(UsageError, match=r"add logger\.entity=lab"):
        launcher.load_config(["resume=downloaded", "logger=wandb"])
    for cure in ("logger=none", "logger=wandb logger.entity=lab", "run.trust_code=true"):
        assert launcher.load_config(["resume=downloaded", *cure.split()]).train.steps == 1


def test_a_stored_cache_folder_is_written_only_if_it_is_the_users_own(folder, corpus):
    train(*QUICK, *corpus, "data.cache_dir=own train.stop_at=1 run.dir=run")
    shutil.rmtree("own")
    assert launcher.load_config(["resume=run"]).data.cache_dir == str(folder / "own")
    file = RunDirectory("run").config_file
    file.write_text(file.read_text().replace(str(folder / "own"), str(folder / "victim")))
    assert train("resume=run").value.status == "completed"
    assert not Path("victim").exists()


@pytest.mark.parametrize("name", ["train.log", "metrics.jsonl", "saved_inputs"])
def test_a_link_in_a_run_is_not_written_through(folder, corpus, name):
    Path("victim").write_text("mine")
    Path("run").mkdir()
    Path("run/starts.jsonl").write_text('{"step": 0, "mesh": {}}\n')
    Path("run", name).symlink_to(folder / "victim")
    assert "symbolic link" in str(train(*QUICK, *corpus, "run.dir=run").value)
    assert Path("victim").read_text() == "mine"


def test_secrets_are_neither_shown_nor_stored(folder, corpus):
    Path("own.py").write_text(
        "class Upload:\n"
        "    def __init__(self, **keys): self.keys = keys\n"
        "    def after_step(self, loop, result):\n"
        "        assert result.step < 2, self.keys\n"
    )
    arguments = f"api_key:typed-literally,other:{TOKEN},eos_token:end-of-the-text,word:'${{oc.env:WORD}}'"
    words = [*QUICK, *corpus, f"callbacks=[{{target:'own.py:Upload',args:{{{arguments}}}}}]"]
    words += ["checkpointing=sync", "checkpointing.every=1", "run.device=cpu"]
    env = {"WORD": "from-the-environment"}
    shown = run_forked(*words, "--cfg", "job", env=env)
    assert "${oc.env:WORD}" in shown and "end-of-the-text" in shown
    for ranks, start in (
        (1, launch),
        (2, run_forked),
    ):  # a forked command's own traceback is multiprocessing's
        output = start(*words, f"run.nproc={ranks}", f"run.dir=run{ranks}", env=env, status=1)
        assert "AssertionError" in output
        shown += output
    stored = b"".join(file.read_bytes() for file in folder.glob("run*/**/*") if file.is_file())
    for secret in ("typed-literally", TOKEN, "from-the-environment"):
        assert secret not in shown and secret.encode() not in stored
    assert read_stored_config("run1")["callbacks"][0]["args"]["eos_token"] == "end-of-the-text"
