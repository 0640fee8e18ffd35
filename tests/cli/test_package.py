"""What the package does as it is imported: its version, the systems that it refuses, and its silence."""

import subprocess
import sys

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import launcher
from launcher.system import OLDEST_PYTHON
from tests.support import ROOT, environment, launch

WINDOWS = "sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None); del signal.SIGUSR1"
OLD_PYTHON = "sys.version_info = (3, 9, 18); del typing.Self"
AS_MODULE = "runpy.run_module('launcher', run_name='__main__')"
AS_SCRIPT = "from launcher.cli.main import main"


def python(*statements):
    code = "; ".join(["import runpy, signal, sys, typing", *statements])
    return subprocess.run(
        [sys.executable, "-c", code], env=environment({}), capture_output=True, text=True, timeout=200
    )


def test_the_version_and_the_oldest_python_have_one_source():
    metadata = ProjectMetadata(str(ROOT), PluginManager())
    assert launch("--version") == f"meshlaunch {metadata.version}\n"
    assert launcher.__version__ == metadata.version
    assert metadata.core.requires_python == ">={}.{}".format(*OLDEST_PYTHON)
    assert metadata.core.classifiers  # hatchling checks them against the official list


@pytest.mark.parametrize("start", [AS_MODULE, AS_SCRIPT])
@pytest.mark.parametrize(("system", "named"), [(WINDOWS, "this is win32"), (OLD_PYTHON, "this is 3.9.")])
def test_another_system_is_refused_with_one_line(system, named, start):
    done = python(system, start)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and line.startswith("error: meshlaunch") and named in line


def test_a_program_on_another_system_can_catch_the_refusal():
    last = python(WINDOWS, "from launcher import Trainer").stderr.splitlines()[-1]
    assert last.startswith("ImportError: meshlaunch runs on Linux")


def test_torchao_is_imported_in_silence_and_can_still_warn():
    imports = "import launcher, logging, torchao.float8, torchao.quantization, torchao.prototype.mx_formats"
    done = python(imports, "logging.getLogger('torchao').warning('of note')")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "of note\n")
