"""What each option is for: less traffic or less memory, counted rather than timed."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from launcher.common.errors import UsageError
from launcher.parallel import fsdp, offload
from launcher.parallel.mesh import local
from launcher.tracking.metrics import Metrics
from tests.parallel.cases import batch_for, build, configure
from tests.ranks import on_ranks

FRUGAL = "fsdp.reshard_after_forward=true fsdp.accumulate=sharded"
LONG = "train.seq_len=512 train.global_batch=1 model.ffn_dim=88"
TRAFFIC = {
    "default": "mesh=hsdp train.global_batch=12",
    "frugal": f"mesh=hsdp train.global_batch=12 {FRUGAL}",
    **{
        ahead: f"model.layers=3 train.global_batch=4 {FRUGAL} fsdp.forward_prefetch={ahead} "
        f"fsdp.backward_prefetch={ahead}"
        for ahead in (0, 1, 2)
    },
}
MEMORY = {
    "plain": f"mesh=ddp {LONG}",
    "ring": f"mesh.cp=4 {LONG}",
    "ulysses": f"mesh.cp=4 mesh.cp_method=ulysses model.kv_heads=4 {LONG}",
    "selective": f"mesh=ddp recompute=selective {LONG}",
    "full": f"mesh=ddp recompute=full {LONG}",
    "offload": f"mesh=ddp offload=activations {LONG}",
}
REFUSED = {
    "fsdp.shard_dim=tests.parallel.cases.always_second_dim model.ffn_dim=45": "layers.0.mlp.down_proj.weight",
    "fsdp.shard_dim=no.such_function": "cannot be imported",
    "fsdp.wrap=Blok": "Block",
    "fsdp.reshard_after_forward=3": "does not divide the 4 ranks",
    "fsdp.reshard_after_forward=2 fsdp.shard_dim=largest": "cannot combine",
    "mesh.tp=4": "2 KV heads",
    "mesh.pp=4 mesh.pp_schedule=interleaved": "8 stages of 4 layers",
    "precision=fp8": "compute capability 8.9",
}


def traffic(world, config):
    """In order: g for a gather, r a reduce-scatter, a an all-reduce, and f and b a block's two passes."""
    model = build(world, config)
    _, batch = batch_for(model)
    events = []

    def noting(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kwargs: (events.append(event), real(*args, **kwargs))[1]
        )

    for block in model.stages[0].network.layers.values():
        block.mlp.register_forward_hook(lambda *_: events.append("f"))
        block.mlp.register_full_backward_hook(lambda *_: events.append("b"))
    with (
        noting(fsdp.GlooAllGather, "__call__", "g"),
        noting(fsdp.GlooReduceScatter, "__call__", "r"),
        noting(torch.distributed, "all_reduce", "a"),
    ):
        model.forward_backward(batch, 1.0)
    return "".join(events)


class Made(TorchDispatchMode):
    """The storages that operators have made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.alive = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        for tensor in out if isinstance(out, tuple) else [out]:
            if type(tensor) is torch.Tensor and tensor.is_floating_point():
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return out


def activation_bytes(world, config):
    """What a forward pass leaves for the backward pass. Offloaded copies are bytes, and do not count."""
    model = build(world, config)
    stage, (micro_batch,) = model.stages[0], batch_for(model)[1].micro_batches
    with torch.no_grad():
        stage(micro_batch.tokens, micro_batch, 1.0, Metrics())  # which leaves the weights gathered
    with Made() as made:
        loss = stage(micro_batch.tokens, micro_batch, 1.0, Metrics())
    weights = {id(local(parameter).untyped_storage()) for parameter in stage.parameters()}
    held = sum(size for storage, size in made.alive.items() if id(storage) not in weights)
    loss.backward()
    return held


def refusal(world, config):
    try:
        build(world, config)
    except UsageError as error:
        return str(error)
    return "accepted"


def observe(world, jobs):
    return {key: function(world, config) for key, (function, config) in jobs.items()}


@pytest.fixture(scope="module")
def seen():
    jobs = {key: (traffic, configure(case)) for key, case in TRAFFIC.items()}
    jobs |= {key: (activation_bytes, configure(case)) for key, case in MEMORY.items()}
    jobs |= {case: (refusal, configure(case)) for case in REFUSED}
    return on_ranks(4, observe, jobs, device="cpu")[0]


def test_accumulation_gathers_and_reduces_each_unit_once(seen):
    units, counts = 3, Counter(seen["default"])
    assert counts["f"] == 2 * 3
    assert (counts["g"], counts["r"], counts["a"]) == (units, units, units)


def test_sharded_accumulation_still_crosses_replicas_once(seen):
    counts = Counter(seen["frugal"])
    assert (counts["r"], counts["a"]) == (3 * 3, 3)


@pytest.mark.parametrize(
    ("ahead", "forward", "backward"),
    [(0, "ggfgfgf", "gbgbgb"), (1, "gggfgff", "ggbgbb"), (2, "ggggfff", "gggbbb")],
)
def test_prefetching_gathers_that_many_units_ahead(seen, ahead, forward, backward):
    assert seen[ahead].replace("r", "") == forward + backward


@pytest.mark.parametrize(
    ("option", "share"),
    [("ring", 0.3), ("ulysses", 0.3), ("selective", 0.5), ("full", 0.2), ("offload", 0.1)],
)
def test_options_shrink_the_activations(seen, option, share):
    assert seen[option] < share * seen["plain"]


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_refused_with_the_reason(seen, case):
    assert REFUSED[case] in seen[case]


def test_offload_parks_a_storage_once_and_again_after_a_write():
    x, weight = torch.randn(64, 64, requires_grad=True), torch.nn.Parameter(torch.randn(64, 64))
    with (
        mock.patch.object(offload, "_Offloaded", wraps=offload._Offloaded) as parked,
        offload.offloaded_activations(x.device, None),
    ):
        y = x + 1
        loss = (y @ weight).sum() + (y.T @ weight.T).sum()
        assert parked.call_count == 1
        loss = loss + y.add_(1).sin().sum()
        assert parked.call_count == 2
    (found,) = torch.autograd.grad(loss, x)
    (expected,) = torch.autograd.grad(
        ((x + 1) @ weight).sum() + ((x + 1).T @ weight.T).sum() + (x + 2).sin().sum(), x
    )
    torch.testing.assert_close(found, expected)
