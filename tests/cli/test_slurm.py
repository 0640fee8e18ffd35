"""What Slurm's options and variables mean for a run. The variables are as Slurm 22.05 sets them."""

import os
import socket
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import OmegaConf
from submitit.slurm.slurm import _make_sbatch_string, _parse_node_list

from launcher.common import scheduler
from launcher.common.errors import UsageError
from launcher.parallel import device
from launcher.sweep.slurm import add_slurm_options, count_task_gpus
from tests.forked import forked
from tests.support import QUICK, command, finish, result


def task(node, local, per_node="2(x2)", tasks=4):
    place = {"NODEID": node, "LOCALID": local, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": per_node}
    place |= {"STEP_NODELIST": "localhost,other", "JOB_ID": 7, "STEP_ID": 0}
    return {f"SLURM_{name}": str(value) for name, value in place.items()}


@pytest.mark.usefixtures("no_gpus")
def test_the_tasks_of_an_srun_are_one_run(corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = {"MASTER_PORT": str(probe.getsockname()[1])}
    argv = command(*QUICK, *corpus, "mesh=hsdp")
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(forked(argv, cwd=tmp_path, env=task(node, local) | port))
            for node in (0, 1)
            for local in (0, 1)
        ]
        for process in tasks:
            finish(process, 0, 200)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert (result(run_dir)["mesh"]["replicate"], result(run_dir)["mesh"]["shard"]) == (2, 2)


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, task(0, 0, "1", 1), task(1, 0) | {"WORLD_SIZE": "16"}],
    ids=["a batch script", "one task", "srun torchrun"],
)
def test_other_places_in_a_job_are_left_alone(variables):
    with mock.patch.dict(os.environ, variables):
        scheduler.adopt_tasks()
        assert "RANK" not in os.environ


def test_uneven_nodes_are_refused():
    with (
        mock.patch.dict(os.environ, task(0, 0, "2,1", 3)),
        pytest.raises(UsageError, match="ntasks-per-node"),
    ):
        scheduler.adopt_tasks()


@pytest.mark.parametrize("nodes", ["a", "gpu[07-09,12],big1", "x1,y[2-3]", "r[3,5]"])
def test_the_first_node_is_the_one_that_submitit_finds(nodes):
    assert scheduler.first_host(nodes) == _parse_node_list(nodes)[0]


@pytest.mark.parametrize(
    ("visible", "usable", "variables", "index", "peer_access_is_off"),
    [
        (2, 2, {}, 1, False),
        (2, 2, {"SLURM_GPUS_PER_TASK": "h100:1"}, 1, False),
        (1, 2, {}, 0, False),
        (1, 1, {}, 0, True),
        (1, 1, {"NCCL_P2P_DISABLE": "0"}, 0, False),
        (1, 0, {}, 0, False),
    ],
    ids=["per node", "per task, unbound", "per task", "in a cgroup", "the user's setting", "not NVIDIA"],
)
def test_a_task_that_sees_only_its_own_gpu_takes_that(
    tmp_path, capsys, visible, usable, variables, index, peer_access_is_off
):
    for name in ("nvidiactl", "nvidia0", "nvidia1"):
        (tmp_path / name).touch()
    allowed = {"nvidiactl", *(f"nvidia{number}" for number in range(usable))}
    cuda = {"is_available": lambda: True, "device_count": lambda: visible, "set_device": mock.Mock()}
    with (
        mock.patch.dict(os.environ, task(0, 1) | variables, SLURM_GPUS_ON_NODE="2"),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "ones"),
        mock.patch.object(device, "_DEVICE_FILES", tmp_path),
        mock.patch.object(os, "access", lambda file, mode: file.name in allowed),
        mock.patch("launcher.common.messages.is_first_local_rank"),
    ):
        scheduler.adopt_tasks()
        assert device.choose_device("cuda") == torch.device("cuda", index)
        settings = os.environ.get("NCCL_P2P_DISABLE"), os.environ.get("NCCL_NVLS_ENABLE")
    assert (settings == ("1", "0")) == peer_access_is_off
    assert ("--gpus-per-node" in capsys.readouterr().err) == peer_access_is_off


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({}, 0),
        ({"gres": "gpu:8"}, 8),
        ({"gres": "gpu"}, 1),
        ({"gres": "gpu:a100"}, 1),
        ({"gres": "nvme:2,gpu:h100:4", "tasks_per_node": 2}, 2),
        ({"gpus_per_node": 8, "tasks_per_node": 8}, 1),
        ({"gpus_per_task": 4, "tasks_per_node": 2}, 4),
        ({"additional_parameters": {"gpus-per-node": "h100:8"}}, 8),
        ({"additional_parameters": {"gpus": 16}, "nodes": 2}, 8),
    ],
)
def test_every_way_to_ask_for_gpus_gives_a_rank_each(options, gpus):
    assert (
        count_task_gpus(OmegaConf.structured(SlurmQueueConf(**options, name="", submitit_folder=""))) == gpus
    )


def test_a_job_asks_to_be_requeued_and_hands_its_cores_to_srun():
    launcher = OmegaConf.structured(SlurmQueueConf(cpus_per_task=64, setup=["module load cuda"]))
    add_slurm_options(launcher)
    options = {"setup": list(launcher.setup), "additional_parameters": dict(launcher.additional_parameters)}
    lines = _make_sbatch_string("true", "logs", **options).splitlines()
    assert {"#SBATCH --requeue", "export SRUN_CPUS_PER_TASK=64", "module load cuda"} <= set(lines)


@pytest.mark.parametrize(
    ("options", "requested"),
    [
        ({"gpus_per_task": 2}, "--gpus-per-node=8"),
        ({"additional_parameters": {"gpus-per-task": "h100:2"}}, "--gpus-per-node=h100:8"),
        ({"gpus_per_task": 2, "gres": "gpu:8"}, "--gres=gpu:8"),
        ({"gpus_per_node": 8}, "--gpus-per-node=8"),
    ],
)
def test_the_tasks_of_a_job_share_the_gpus_of_their_node(options, requested):
    launcher = OmegaConf.structured(SlurmQueueConf(**options, tasks_per_node=4, name="", submitit_folder=""))
    add_slurm_options(launcher)
    given = {
        key: launcher[key] for key in ("gpus_per_task", "gpus_per_node", "gres", "additional_parameters")
    }
    assert [word for word in _make_sbatch_string("true", "logs", **given).split() if "gpu" in word] == [
        requested
    ]
    assert count_task_gpus(launcher) == 2
