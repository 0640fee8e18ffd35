"""The sampler on GPUs: its CUDA graph, and how often the host waits."""

import pytest
import torch

import launcher
from tests.models.zoo import save_model
from tests.ranks import on_ranks
from tests.rl.support import COMMON, HERE, prompts, write
from tests.support import training_rows
from tests.train.runs import train

PROMPTS = ["mesh ra", "s", "ring step loss token row sh", "token tok", "mesh ra"]
# Whether its decode step is captured. In fp32 the host loops over the experts, and a scan's length grows.
KINDS = {"llama": True, "gemma2": True, "mixtral": False, "qwen3_5_text": False}


def _sample(folder, device, **sampling):
    model = launcher.load(folder, [f"run.device={device}", "eval.batch=4", "eval.max_length=80"])
    object.__setattr__(model.sampler, "stop_ids", range(0, 256, 50))
    return [one for group in model.sample(PROMPTS, samples=2, **sampling) for one in group]


def _on_both(world, folders):
    from tests.simulated_gpu.device import tracing

    found = {}
    for kind, folder in folders.items():
        options = {"max_tokens": 70 if kind == "llama" else 20, "top_k": 100, "top_p": 0.95}
        with tracing() as trace:
            on_gpu = _sample(folder, "cuda", **options)
        found[kind] = on_gpu, _sample(folder, "cpu", **options), trace.count("graph")
    return found


@pytest.mark.slow
def test_a_gpu_samples_what_a_cpu_does(tmp_path):
    folders = {kind: save_model(tmp_path / kind, kind) for kind in KINDS}
    for kind, (on_gpu, on_cpu, replays) in on_ranks(1, _on_both, folders, device="simulated")[0].items():
        assert [one.token_ids for one in on_gpu] == [one.token_ids for one in on_cpu], kind
        assert on_gpu[0].logprobs == pytest.approx(on_cpu[0].logprobs, abs=1e-4)
        assert len({len(one.token_ids) for one in on_gpu}) > 2 and bool(replays) == KINDS[kind], kind


def _waits(world, folder):
    from tests.simulated_gpu.device import tracing

    model = launcher.load(folder, ["run.device=cuda", "eval.max_length=100"])
    object.__setattr__(model.sampler, "stop_ids", ())
    model.generate("warm", max_tokens=1)
    waits = []
    for tokens in (16, 64):
        with tracing() as trace:
            model.generate(PROMPTS, max_tokens=tokens)
        waits.append((trace.count("wait"), trace.count("graph")))
    return waits


def test_the_host_waits_once_in_many_tokens(tmp_path):
    (few, _), (many, replays) = on_ranks(1, _waits, save_model(tmp_path, "llama"), device="simulated")[0]
    assert replays >= 62 and many - few <= 3 * 5  # a few uploads and downloads for each 16 tokens


@pytest.mark.slow
def test_grpo_in_bf16_with_compiled_blocks_experts_and_lora(tmp_path):
    data = ["data=files", f"data.path={write(tmp_path / 'p.jsonl', prompts(20))}", *COMMON.split()]
    line = f"objective.rewards=[{HERE}:remainder] precision=bf16 train.steps=2 objective.beta=0.1"
    cases = {
        "compiled": "train.compile=true",
        "experts": "model.experts=4 mesh=fsdp_ep",
        "lora": "lora.rank=4",
    }
    lines = [f"run.dir={tmp_path / name} {line} {keys}" for name, keys in cases.items()]
    for name, outcome in zip(cases, train(data, *lines, ranks=2, device="cuda"), strict=True):
        assert getattr(outcome.value, "status", outcome.value) == "completed"
        for row in training_rows(tmp_path / name):
            assert row["logprob_difference"] < 4 * torch.finfo(torch.bfloat16).eps and row["grad_norm"] > 0
