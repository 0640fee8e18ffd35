"""What stands in for `torch.cuda`. SIMULATED_GPU names the model, and CUDA_VISIBLE_DEVICES hides devices."""

import os
import pickle
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.simulated_gpu.device import add_kernel, from_host, host, library, require

MODELS = {  # the driver's name, the compute capability, GiB, multiprocessors
    "H100": ("NVIDIA H100 80GB HBM3 (simulated)", (9, 0), 79, 132),
    "A100": ("NVIDIA A100-SXM4-80GB (simulated)", (8, 0), 79, 108),
    "L4": ("NVIDIA L4 (simulated)", (8, 9), 22, 58),
    "V100": ("Tesla V100-SXM2-32GB (simulated)", (7, 0), 31, 80),
    "B200": ("NVIDIA B200 (simulated)", (10, 0), 178, 148),
    "MI250": ("AMD Instinct MI250X/MI250 (simulated)", (9, 0), 63, 104),
    "MI300X": ("AMD Instinct MI300X (simulated)", (9, 4), 191, 304),
}
AMD_ARCHITECTURES = {"MI250": "gfx90a", "MI300X": "gfx942"}


def model():
    return os.environ.get("SIMULATED_GPU", "H100")


def amd_architecture():
    return AMD_ARCHITECTURES.get(model())


def hip_version():
    return "7.1.0" if amd_architecture() else None


@contextmanager
def simulating(name):
    """Switch a running process to another model of GPU, and to torch's ROCm build if that is AMD's."""
    with (
        mock.patch.dict(os.environ, SIMULATED_GPU=name),
        mock.patch.object(torch.version, "hip", hip_version()),
    ):
        yield


def properties(device=None):
    name, (major, minor), gib, processors = MODELS[model()]
    return SimpleNamespace(
        name=name,
        gcnArchName=f"{amd_architecture()}:sramecc+:xnack-" if amd_architecture() else name,
        major=major,
        minor=minor,
        total_memory=gib << 30,
        multi_processor_count=processors,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def capability(device=None):
    return properties().major, properties().minor


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    return min(8, sum(name.strip().isdecimal() for name in visible))


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index or 0
    require(index < device_count(), "CUDA error: invalid device ordinal")
    torch._C._accelerator_setDeviceIndex(index)


def can_access_peer(device, peer):
    assert 0 <= device < device_count(), "Invalid device id"
    assert 0 <= peer < device_count(), "Invalid peer device id"
    return model() != "L4"


def exchange_device(index):
    return torch._C._accelerator_exchangeDevice(index) if index >= 0 else -1


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **options):
        return super().__new__(cls, device or "cuda")

    def __init__(self, *args, **options):
        pass


class Event(torch.Event):
    def __new__(cls, *args, **options):
        return super().__new__(cls, "cuda")

    def __init__(self, *args, **options):
        pass

    def record(self, stream=None):
        super().record(stream or torch.accelerator.current_stream())


def resize_storage(storage, size, on_cpu=torch.UntypedStorage.resize_):
    """FSDP frees weights this way, and the CPU build has no branch for CUDA there."""
    if storage.device.type != "cuda":
        return on_cpu(storage, size)
    library.resize_storage(storage._cdata, size)
    return storage


def integer_histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers, which the CPU's does not."""
    return from_host(torch.histc(host(x).double(), bins, min, max), x.device, x.dtype)


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU") and not has_kernel(name, "CUDA"):
            library.simulate_operator(name.encode())
    library.simulate_operator(b"aten::copy_")
    add_kernel("record_stream", lambda tensor, stream: None)
    add_kernel("histc", integer_histc)
    torch.UntypedStorage.resize_ = resize_storage
    torch.version.hip = hip_version()

    # Each name has a function of its own, since Dynamo refuses one function under two.
    vars(torch.cuda).update(
        _initialized=True,
        _lazy_init=lambda: None,
        init=lambda: None,
        is_initialized=lambda: True,
        is_available=lambda: device_count() > 0,
        device_count=device_count,
        set_device=set_device,
        current_device=lambda: torch._C._accelerator_getDeviceIndex(),
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        can_device_access_peer=can_access_peer,
        get_device_properties=properties,
        get_device_capability=capability,
        get_device_name=lambda device=None: properties().name,
        is_bf16_supported=lambda including_emulation=True: capability() >= (8, 0),
        Stream=Stream,
        Event=Event,
        stream=lambda stream: stream or nullcontext(),
        current_stream=lambda device=None: torch.accelerator.current_stream(device),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        max_memory_allocated=lambda device=None: 0,
        # The CPU's kernels draw from the CPU's generator.
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch.cuda.memory._record_memory_history = lambda *args, **options: None
    torch.cuda.memory._dump_snapshot = lambda path: Path(path).write_bytes(pickle.dumps({"segments": []}))
