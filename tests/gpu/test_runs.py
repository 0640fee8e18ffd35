"""Whole runs on GPUs: updates, resumes, exports, and machines whose GPUs or compiler do not work."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import launcher
from launcher.common import compat
from launcher.common.errors import LauncherError
from launcher.parallel import host
from launcher.parallel.device import choose_device
from launcher.train.run import run
from tests.forked import run_forked
from tests.parallel.cases import build, configure
from tests.ranks import has_fp8, on_ranks, simulation
from tests.reference import relative_error
from tests.support import QUICK, ROOT, command, finish, launch, result, started, training_rows
from tests.train.runs import attempt, config_of, train
from tests.train.test_updates import RECIPE, steps_with_a_fault_on_one_rank, update_error

EAGER = "train.compile=false"


def updates(world, configs):
    return [
        (update_error(world, config), steps_with_a_fault_on_one_rank(world, config)) for config in configs
    ]


def test_clipping_and_skipping_on_the_device_equal_one_plain_process():
    cases = ["", "optim=muon", "optim=muon offload=cpu"]
    for error, steps in on_ranks(
        1, updates, [configure(f"{RECIPE} {case}") for case in cases], device="cuda"
    )[0]:
        assert error < 1e-4
        assert [(skipped, moved) for skipped, moved, *_ in steps] == [
            (False, True),
            (True, False),
            (False, True),
        ]


def test_runs_resume(corpus, tmp_path):
    cases = ["precision=bf16", "precision=fp16 checkpointing=sync", "precision=bf16 offload=all optim=muon"]
    cases.append("precision=bf16 profile.start=2 profile.steps=1 profile.memory=true")
    commands = []
    for index, case in enumerate(cases):
        commands += [f"{case} {EAGER} run.dir={tmp_path}/whole{index}"]
        commands += [
            f"{case} {EAGER} run.dir={tmp_path}/cut{index} train.stop_at=3",
            f"resume={tmp_path}/cut{index}",
        ]
    outcomes = train(corpus, *commands, device="cuda")
    assert not [outcome.value for outcome in outcomes if isinstance(outcome.value, LauncherError)]
    for index in range(len(cases)):
        whole, cut = (
            [row["loss"] for row in training_rows(tmp_path / f"{run}{index}")] for run in ("whole", "cut")
        )
        assert cut == pytest.approx(whole, rel=1e-3)  # the backward pass of flash attention adds in any order
        assert result(tmp_path / f"cut{index}")["eval_loss"] < whole[0]
    assert (tmp_path / "whole3/profile/step2_rank0.memory.pickle").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_batch_ramp_in_a_pipeline_and_a_compiled_phase_equal_the_cpu(corpus, tmp_path):
    ramp = (
        "train.global_batch=1 train.batch_ramp=[{step:2,rows:6},{step:3,rows:3}] train.steps=3 eval.every=1"
    )
    phase = "train.new_phase=true train.seq_len=48 train.steps=5 train.batch_ramp=[{step:5,rows:4}]"
    train(corpus, f"{ramp} run.dir={tmp_path}/cpu", f"resume={tmp_path}/cpu {phase}")
    on_gpus = [f"{ramp} {EAGER} mesh=fsdp_pp run.dir={tmp_path}/gpu"]
    on_gpus.append(f"resume={tmp_path}/gpu {phase} mesh=fsdp train.compile=true")
    train(corpus, *on_gpus, ranks=2, device="cuda")
    cpu, gpu = ([row["grad_norm"] for row in training_rows(tmp_path / name)] for name in ("cpu", "gpu"))
    assert len(cpu) == 5 and gpu == pytest.approx(cpu, rel=1e-3)


def generate(world, run_dir):
    return [
        launcher.generate(run_dir, "mesh", [f"run.device={d}"], max_tokens=8, temperature=0)
        for d in ("cuda", "cpu")
    ]


@pytest.mark.slow
@pytest.mark.skipif(not has_fp8(), reason="this GPU has no fp8")
@pytest.mark.exhaustive
def test_fp8_is_the_same_on_one_rank_and_two_and_its_checkpoints_are_plain(corpus, tmp_path):
    """With micro-batches of the same rows, the scales are the same too."""
    course = f"{EAGER} train.micro_batch=1 schedule.warmup=0 optim.lr=0.003"
    fp8 = f"precision=fp8 {course}"
    train(
        corpus,
        f"{fp8} run.dir={tmp_path}/one",
        f"precision=bf16 {course} run.dir={tmp_path}/bf16",
        device="cuda",
    )
    two = f"resume={tmp_path}/two"
    outcomes = train(
        corpus,
        f"{fp8} run.dir={tmp_path}/two train.stop_at=2",
        f"{two} train.stop_at=4 checkpointing=sync",
        f"{two} precision=bf16",
        ranks=2,
        device="cuda",
    )
    assert outcomes[-1].value.status == "completed"
    one, two, bf16 = (
        [row["grad_norm"] for row in training_rows(tmp_path / name)] for name in ("one", "two", "bf16")
    )
    assert two[0] == pytest.approx(one[0], rel=1e-5)
    assert two[0] != pytest.approx(bf16[0], rel=1e-5)
    assert two == pytest.approx(one, rel=0.05)
    assert one == pytest.approx(bf16, rel=0.1)
    assert not [file for file in tmp_path.rglob("*.distcp") if b"torchao" in file.read_bytes()]
    assert list(launcher.export(tmp_path / "one", tmp_path / "export").glob("*.safetensors"))
    on_gpu, on_cpu = on_ranks(1, generate, tmp_path / "one", device="cuda")[0]
    assert on_gpu == on_cpu != ""


def on_a_machine_with_faults(world, corpus, folder):
    def outcome(words):
        compat.why_not_compile.cache_clear()
        return attempt(run, config_of(corpus, f"{words} train.steps=1 run.dir={folder}/{len(seen)}"))

    seen = {}
    backend = torch._TorchCompileInductorWrapper
    with mock.patch.object(backend, "__call__", side_effect=RuntimeError("Python.h is missing")):
        seen["no compiler"] = outcome("")
        seen["no compiler, and asked for"] = outcome("train.compile=true")
        with mock.patch.object(compat, "why_not_compile", return_value=None):
            seen["a model that does not compile"] = outcome("")

    with mock.patch.object(
        torch, "ones", side_effect=RuntimeError("CUDA error: no kernel image is available")
    ):
        seen["too new"] = attempt(choose_device, "auto")
    with (
        mock.patch.object(host, "has_gpu_driver", return_value=True),
        mock.patch.object(torch.cuda, "is_available", return_value=False),
    ):
        seen["a CPU build"] = outcome("")
        with (
            mock.patch.object(torch.backends.cuda, "is_built", return_value=True),
            mock.patch.object(torch.cuda, "init", side_effect=RuntimeError("The NVIDIA driver is too old")),
        ):
            seen["an old driver"] = outcome("")
            seen["an old driver, and asked for"] = outcome("run.device=cuda")
            seen["the CPU, asked for"] = outcome("run.device=cpu")
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            seen["hidden"] = outcome("")
    return seen


@pytest.fixture(scope="module")
def faults(corpus, tmp_path_factory):
    return on_ranks(1, on_a_machine_with_faults, corpus, tmp_path_factory.mktemp("runs"), device="simulated")[
        0
    ]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no compiler", "Python.h is missing), so the run is uncompiled"),
        ("a model that does not compile", "Python.h is missing). The run continues uncompiled"),
        ("a CPU build", "is built for CPUs only"),
        ("an old driver", "so the run is on the CPU: RuntimeError: The NVIDIA driver is too old"),
    ],
)
def test_a_run_says_what_it_goes_without(faults, case, words):
    assert faults[case].value.status == "completed"
    assert words in faults[case].output


@pytest.mark.parametrize("case", ["the CPU, asked for", "hidden"])
def test_a_cpu_that_was_meant_gets_no_warning(faults, case):
    assert faults[case].value.status == "completed"
    assert "cannot use" not in faults[case].output


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no compiler, and asked for", "train.compile=false"),
        ("an old driver, and asked for", "driver is too old"),
        ("too new", "no kernel image"),
    ],
)
def test_what_was_asked_for_and_cannot_work_is_refused(faults, case, words):
    assert isinstance(faults[case].value, LauncherError)
    assert words in str(faults[case].value)


def overlaps(world):
    def chosen():
        return build(world, configure("mesh=fsdp_tp train.compile=auto")).compiler.async_tp

    found = [chosen()]
    with mock.patch.object(compat, "enable_symmetric_memory", side_effect=RuntimeError("not supported")):
        found.append(chosen())
    with mock.patch.object(torch.ops.symm_mem, "fused_matmul_reduce_scatter", lambda x, *_: x[:64]):
        found.append(chosen())
    os.environ["SIMULATED_GPU"] = "L4"  # whose GPUs are not peers
    return [*found, chosen()]


def test_tp_overlaps_only_where_that_works():
    assert on_ranks(2, overlaps, device="simulated") == [[True, False, False, False]] * 2


@pytest.mark.slow
def test_the_demo_runs_on_one_gpu(corpus, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    machine = {**simulation(), "CUDA_VISIBLE_DEVICES": "0", "MESHLAUNCH_VENV": "none", "PATH": path}
    argv = [ROOT / "scripts/demo", *QUICK, *corpus, EAGER, "log.sample=5", f"run.dir={tmp_path}"]
    with started(argv, env=machine) as process:
        assert "on 1 cuda rank" in finish(process, 0, 300)


def own_loop(world):
    torch.manual_seed(0)
    model, batch = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(4, 8)
    expected = torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))
    with launcher.sharded(model, launcher.load_config(["precision=fp32"])) as share:
        model(share.rows(batch)).square().mean().backward()
        return share.device.type, max(map(relative_error, (p.grad for p in model.parameters()), expected))


def test_a_loop_of_ones_own_runs_on_gpus():
    for device, error in on_ranks(2, own_loop, device="cuda"):
        assert device == "cuda"
        assert error < 1e-5


@pytest.mark.slow
@pytest.mark.exhaustive
def test_plan_verify_and_eval_use_the_gpus(corpus, tmp_path):
    words, options = [*QUICK, *corpus, EAGER], {"env": simulation(), "cwd": tmp_path}
    assert "H100" in launch("plan", *words, "plan.world=2", **options)
    assert "cuda" in launch("verify", *words, "mesh=fsdp_cp", "precision=fp8", "run.nproc=2", **options)
    launch(*words, "mesh=auto", "run.nproc=2", "run.dir=run", **options)
    scored = json.loads(launch("eval", "run", **options).splitlines()[-1])
    assert scored["eval_loss"] == pytest.approx(result(tmp_path / "run")["eval_loss"], rel=1e-3)


@pytest.mark.slow
def test_the_headline_command_on_four_gpus_resumes_on_three_cpus_and_exports(corpus, tmp_path):
    simulation()
    words = [*QUICK, *corpus, "mesh=hsdp_cp", "precision=bf16"]
    argv = command(*words, "train.stop_at=3", f"run.dir={tmp_path}/run", torchrun=4)
    with started([ROOT / "scripts/simulated-gpu", *argv]) as process:
        assert "cp=2 on 4 cuda ranks" in finish(process, 0, 800)
    assert "on 3 cpu ranks" in run_forked(f"resume={tmp_path}/run", "run.nproc=3", "run.device=cpu")
    launcher.export(tmp_path / "run", tmp_path / "export")
    train(corpus, f"run.dir={tmp_path}/one")
    found, expected = (training_rows(tmp_path / name) for name in ("run", "one"))
    assert [row["batch_id"] for row in found] == [row["batch_id"] for row in expected]
    assert [row["grad_norm"] for row in found] == pytest.approx(
        [row["grad_norm"] for row in expected], rel=0.03
    )
