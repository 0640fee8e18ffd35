"""Python imports this at its start. It waits for `import torch`, so a process without torch pays nothing."""

import ctypes
import importlib
import importlib.util
import os
import sys


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a program may look for torch before it imports it
        if spec:
            spec.loader.exec_module = with_devices(spec.loader.exec_module)
        return spec


def with_devices(exec_module):
    def load(module):
        # First, since torch looks for its CUDA hooks once, as it is imported.
        ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"], ctypes.RTLD_GLOBAL)
        exec_module(module)
        for part in ("runtime", "memory", "matmul", "graphs", "attention", "nccl", "compiler", "fork"):
            importlib.import_module(f"tests.simulated_gpu.{part}").install()

    return load


importlib.import_module("tests.simulated_gpu")  # before the working directory can offer another `tests`
sys.meta_path.insert(0, TorchFinder())
