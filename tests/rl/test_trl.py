"""Our loss and gradients against trl's GRPOTrainer, on the same rollouts.

Both take two updates by plain SGD, so the change of the weights is the sum of two gradients. The second has
ratios that are not 1, some of them clipped, and a KL term that is not 0.
"""

import random

import pytest
import torch

from launcher.config.hydra.compose import load_config
from launcher.parallel.mesh import local
from launcher.train.callbacks import Callback
from launcher.train.run import run
from tests.models.zoo import save_model
from tests.ranks import on_ranks
from tests.rl.support import HERE, prompts, remainder, sometimes, write

PROMPTS, GROUP, LIMIT, LR, EOS = prompts(3), 4, 10, 0.03, 256
CASES = {  # our keys, and trl's
    "dapo": (
        "objective.clip_low=0.1 objective.clip_high=0.15 objective.truncated=skip",
        {"epsilon": 0.1, "epsilon_high": 0.15, "mask_truncated_completions": True},
    ),
    "grpo": (
        "objective.average=sequence objective.beta=0.3 rollout.temperature=0.7",
        {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7},
    ),
    "dr_grpo": (
        "objective.average=constant objective.advantage=group objective.truncated=skip optim.lr=0.2",
        {
            "loss_type": "dr_grpo",
            "scale_rewards": "none",
            "mask_truncated_completions": True,
            "learning_rate": 0.2,
        },
    ),
    "gspo": (
        "objective.ratio=sequence objective.average=sequence objective.clip_low=0.1 objective.clip_high=0.1 "
        "objective.beta=0.3",
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.1, "beta": 0.3},
    ),
    "corrected": (
        "objective.max_correction=1.5",
        {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.5},
    ),
}


def completion(prompt, index):
    """Token ids, a sampler's log-probabilities, and a mask that gives the third token to an environment."""
    generator = random.Random(f"{prompt}/{index}")
    length = LIMIT if index == 1 else generator.randint(4, LIMIT - 1)
    ids = [*generator.choices(range(256), k=length - 1), 7 if index == 1 else EOS]
    return ids, [generator.uniform(-6.5, -4.5) for _ in ids], [int(place != 2) for place in range(length)]


def given(rollouts, sampler):
    for one in rollouts:
        for token, logprob, own in zip(*completion(one.prompt, one.index), strict=True):
            sampler.add(one, [token], [logprob] if own else None)


def _ours(world, folder):
    data, found = write(folder / "prompts.jsonl", PROMPTS), {}
    for name, (keys, _) in CASES.items():
        line = (
            f"objective=grpo model=hf model.path={folder} data=files data.path={data} data.chat=false "
            f"objective.rewards=[{HERE}:remainder,{{target:{HERE}:sometimes,weight:0.5}}] "
            f"rollout.target={__file__}:given rollout.max_tokens={LIMIT} objective.group_size={GROUP} "
            "objective.updates=2 objective.max_correction=null train.seq_len=57 train.global_batch=3 "
            "train.steps=1 data.eval_fraction=0 "
            f"train.micro_batch=1 train.clip=0 optim=custom optim.target=torch.optim.SGD optim.lr={LR} "
            "optim.weight_decay=0 schedule=constant schedule.warmup=0 checkpointing=none run.device=cpu "
            f"run.dir={folder / name} {keys}"
        )

        def keep(loop, result, name=name):
            found[name] = (
                result,
                {key: local(p).clone() for key, p in loop.train_step.model.trainable.items()},
            )

        run(load_config(line.split()), [Callback(keep)])
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(
        folder, "gemma2", vocab_size=257
    )  # it has a window, and a softcap that the temperature follows
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return on_ranks(1, _ours, folder, device="cpu")[0]


def _rollout_func(texts, trainer):
    ids, logprobs, masks = zip(*(completion(text, n % GROUP) for n, text in enumerate(texts)), strict=True)
    prompt_ids = [list(text.encode()) for text in texts]
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": list(ids),
        "logprobs": list(logprobs),
        "env_mask": list(masks),
    }


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_trls(folder, ours, tmp_path, case):
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM

    class Trainer(trl.GRPOTrainer):
        def compute_loss(self, *args, **options):
            self.use_vllm = case == "corrected"  # it corrects only the log-probabilities of vLLM
            loss = super().compute_loss(*args, **options)
            self.use_vllm = False
            losses.append(loss.item())
            return loss

    options = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "logging_steps": 2,
    }
    options |= {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {
        "num_generations": GROUP,
        "per_device_train_batch_size": 3 * GROUP,
        "max_completion_length": LIMIT,
    }
    options |= {"num_iterations": 2, "max_steps": 2, "reward_weights": [1, 0.5], "save_strategy": "no"}
    options |= {"model_init_kwargs": {"attn_implementation": "eager"}}
    losses, before = [], AutoModelForCausalLM.from_pretrained(folder).state_dict()
    args = trl.GRPOConfig(str(tmp_path), **options | CASES[case][1])
    trainer = Trainer(
        str(folder), [remainder, sometimes], args, Dataset.from_list(PROMPTS), rollout_func=_rollout_func
    )
    trainer.train()

    (result, weights), logged = ours[case], trainer.state.log_history[0]
    assert result.loss == pytest.approx(sum(losses) / 2, abs=2e-6)
    assert result.metrics["reward"] == pytest.approx(logged["reward"])
    assert result.metrics["clipped_share"] > 0
    for name, parameter in trainer.model.named_parameters():
        change = parameter.detach() - before[name]
        rounding = torch.finfo(torch.float32).eps * before[name].norm()
        assert (weights[name] - parameter).norm() < 2e-5 * change.norm() + rounding, name
        assert change.norm() > 500 * rounding or change.ndim == 1
