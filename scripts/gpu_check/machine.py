"""The GPUs and the software that a report was made on."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from launcher.common.errors import UsageError
from launcher.config.schema import PrecisionConfig
from launcher.parallel.precision import compute_dtype
from launcher.version import __version__
from scripts.gpu_check.models import TRANSFORMERS

_PACKAGES = (
    *("triton", "transformers", "peft", "torchao", "flash-attn-3", "flash-attn-4"),
    *("flash-linear-attention", "causal-conv1d", "mamba-ssm"),
)


def is_simulated() -> bool:
    return "(simulated)" in torch.cuda.get_device_name(0)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def why_not_run(words: list[str]) -> str | None:
    """Return why this machine cannot run a case with these overrides, or None if it can."""
    packages = []
    if any(word in TRANSFORMERS for word in words):
        packages.append("transformers")
    if any(word.startswith("lora.") for word in words):
        packages.append("peft")
    if any(word.endswith(".quantize=nf4") for word in words):
        packages.append("bitsandbytes")
    if "precision=fp8" in words:
        packages.append("torchao")
        try:
            compute_dtype(PrecisionConfig(param_dtype="bf16", fp8=True), torch.device("cuda", 0))
        except UsageError:
            return "this GPU has no fp8"
    missing = [package for package in packages if find_spec(package) is None]
    return f"needs {' and '.join(missing)}" if missing else None


def describe() -> list[tuple[str, str]]:
    gpu = torch.cuda.get_device_properties(0)
    size = f"{gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    rows = [
        ("GPUs", f"{torch.cuda.device_count()} × {gpu.name}, {size}"),
        ("driver", _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")),
        ("host", f"{platform.machine()}, {cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"),
        ("meshlaunch", f"{__version__}, commit {_first_line('git', 'describe', '--always', '--dirty')}"),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
    ]
    if not is_simulated():
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        rows.append(("libraries", f"{toolkit}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"))
    return rows + [(package, _version(package)) for package in _PACKAGES]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _first_line(*command: str) -> str:
    if not shutil.which(command[0]):
        return "unknown"
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else "unknown"
