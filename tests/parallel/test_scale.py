"""What a rank pays does not grow with the world."""

from functools import partial
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from launcher.checkpoint.state import Progress
from launcher.checkpoint.weights import load_parameters
from launcher.common import compat
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config
from launcher.modeling import init
from launcher.modeling.build import build_spec
from launcher.parallel.mesh import Mesh, local
from launcher.parallel.world import all_reduce, neighbours
from launcher.train.model import shard_model
from launcher.train.step import TrainStep
from tests.parallel.cases import batch_for, build
from tests.ranks import on_ranks
from tests.support import QUICK

RANKS = 6
MESHES = ["mesh=fsdp", "mesh=ddp", "mesh.replicate=3 mesh.tp=2", "mesh.pp=2 fsdp.shard_dim=largest"]


@pytest.mark.parametrize("ranks", [1, 2, 3, 6, 8, 100, 512])
def test_the_tree_reaches_every_rank_through_few_peers(ranks):
    found = [neighbours(rank, ranks) for rank in range(ranks)]
    assert sorted(child for _, children in found for child in children) == list(range(1, ranks))
    assert all(found[child][0] == rank for rank, (_, children) in enumerate(found) for child in children)
    assert max(len(children) for _, children in found) == (ranks - 1).bit_length()


def _fail(rank):
    if rank in (2, 4):
        raise UsageError(f"rank {rank}")


def _agree(world):
    group, process = dist.new_group(backend="gloo"), psutil.Process()
    before = process.num_fds()
    total = all_reduce(torch.tensor([world.rank, 1]), group, torch.add).tolist()
    opened = process.num_fds() - before
    with pytest.raises(UsageError) as raised:
        world.run_and_sync_errors(partial(_fail, world.rank))
    return total, opened, world.all_reduce_max(world.rank * 5 % 6), str(raised.value)


def _draw(world, folder, mesh):
    """Whether this rank's weights are those of one process, and how many groups it drew, of how many."""
    config = load_config(["model=hf", f"model.path={folder}", "model.pretrained=false", *mesh.split()])
    whole = build_spec(config, 0)
    model = shard_model(build_spec(config, 0), config, Mesh(config.mesh.fit(world.size), world))
    draw = init.SeededInit._draw
    with mock.patch.object(init.SeededInit, "_draw", autospec=True, side_effect=draw) as counted:
        load_parameters(model.parameters, model.spec, None, mesh=model.mesh)
    same = all(
        torch.equal(local(p), whole.weights(name, compat.local_region(p)))
        for name, p in model.parameters.items()
        if local(p).numel()
    )
    return same, counted.call_count, len(whole.drawn)


def _largest_muon_buffer(world, mesh):
    """Over the size of the largest matrix."""
    model = build(world, load_config([*QUICK, "model.vocab_size=64", "optim=muon", *mesh.split()]))
    step, (_, batch) = TrainStep(model, model.config), batch_for(model)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
    ):
        step(batch, Progress())
    buffers = [tensor for call in exchange.call_args_list for tensor in call.args[:2]]
    return max(map(torch.numel, buffers + [call.args[0] for call in broadcast.call_args_list])) / (32 * 64)


def _measure(world, folder):
    agreed = *_agree(world), [_largest_muon_buffer(world, mesh) for mesh in ("mesh=ddp", "mesh.replicate=3")]
    dist.barrier()
    with mock.patch.object(init, "GROUP_SIZE", 1500), mock.patch.object(init, "_PIECE", 300):
        return agreed, {mesh: _draw(world, folder, mesh) for mesh in MESHES}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    from transformers import AutoConfig

    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    AutoConfig.for_model("llama", vocab_size=70, num_hidden_layers=2, **sizes).save_pretrained(folder)
    return on_ranks(RANKS, _measure, folder, device="cpu")


def test_ranks_agree_through_their_neighbours_alone(found):
    for rank, ((total, opened, highest, error, _), _) in enumerate(found):
        parent, children = neighbours(rank, RANKS)
        assert (total, highest, error) == ([15, 6], 5, "rank 2")
        assert opened <= len(children) + (parent is not None)  # a neighbour may have connected first
    assert any(opened for (_, opened, *_), _ in found)


def test_muons_buffers_hold_one_matrix_however_many_replicas_there_are(found):
    assert [sizes for (*_, sizes), _ in found] == [[1, 1]] * RANKS


@pytest.mark.parametrize("mesh", MESHES)
def test_each_rank_draws_a_share_of_the_first_weights(found, mesh):
    for _, draws in found:
        same, drawn, groups = draws[mesh]
        assert same
        assert groups > RANKS
        assert drawn <= -(-groups // RANKS) + ("pp" in mesh)
