"""Compiling device.cpp against this Python's torch, and the environment that switches the simulation on."""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "SIMULATED_GPU_LIBRARY"


class Unavailable(Exception):
    """The message says why the simulation cannot be built."""


def environment():
    """Every Python that starts with these variables has the devices once it imports torch."""
    paths = [HERE / "site", HERE.parents[1], os.environ.get("PYTHONPATH")]
    return {LIBRARY: str(library()), "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def library():
    spec = find_spec("torch")
    if spec is None:
        raise Unavailable(f"{sys.executable} has no torch.")
    torch = Path(spec.origin).resolve().parent
    if sys.platform != "linux":
        raise Unavailable("they need Linux.")
    if any((torch / "lib").glob("libc10_[ch]*")):  # cuda or hip, whose devices cannot be replaced
        raise Unavailable("they need the CPU build of torch, and this one is built for GPUs.")

    source = HERE / "device.cpp"
    key = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    target = cache / "meshlaunch" / "simulated-gpu" / f"{key.hexdigest()[:16]}.so"
    if not target.exists():
        _compile(source, torch, target)
    return target


def _compile(source, torch, target):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise Unavailable(f"they need the C++ compiler {compiler}; install it, or name another in CXX.")
    target.parent.mkdir(parents=True, exist_ok=True)
    aside = target.with_suffix(f".{os.getpid()}")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-isystem{torch}/include"]
    links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    done = subprocess.run([compiler, *flags, source, *links, "-o", aside], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{compiler} failed on {source}:\n{done.stderr[-2000:]}")
    aside.rename(target)
