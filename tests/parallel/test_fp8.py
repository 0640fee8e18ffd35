"""fp8's rounding and its all-gather, with torchao emulating the products so that any device will do."""

from functools import partial
from unittest import mock

import torch

from launcher.parallel import fp8, gloo
from launcher.train import model
from launcher.train.run import run
from tests.ranks import on_ranks
from tests.support import training_rows
from tests.train.runs import config_of


def train_emulated(world, configs):
    gathered, gather = set(), gloo.AllGather.__call__

    def noting(self, output_tensor, **others):
        gathered.add(output_tensor.dtype)
        gather(self, output_tensor, **others)

    with (
        mock.patch.object(model, "convert_to_fp8", partial(fp8.convert_to_fp8, emulate=True)),
        mock.patch("launcher.train.run.compute_dtype"),
        mock.patch.object(model, "compute_dtype", return_value=torch.bfloat16),
        mock.patch.object(gloo.AllGather, "__call__", noting),
    ):
        for config in configs:
            run(config)
    return gathered


def test_fp8_trains_close_to_bf16_and_resumes(corpus, tmp_path):
    commands = [f"precision={name} run.dir={tmp_path}/{name}" for name in ("bf16", "fp8")]
    commands += [f"precision=fp8 run.dir={tmp_path}/cut {stop}" for stop in ("train.stop_at=3", "")]
    gathered, _ = on_ranks(2, train_emulated, [config_of(corpus, line) for line in commands], device="cpu")
    bf16, whole, cut = (
        [row["grad_norm"] for row in training_rows(tmp_path / name)] for name in ("bf16", "fp8", "cut")
    )
    assert torch.uint8 in gathered  # fp8 weights and bf16 norms travel together as bytes
    assert cut == whole != bf16
    torch.testing.assert_close(whole, bf16, rtol=0.05, atol=0)
