"""Our loss, rewards and gradient against trl's trainers, each from the same file of pairs."""

import pytest
import torch

from launcher.checkpoint.weights import load_parameters
from launcher.config.hydra.compose import load_config
from launcher.data.corpus import open_corpus
from launcher.data.tokenize.tokenizer import ByteTokenizer
from launcher.modeling.build import build_spec
from launcher.parallel.mesh import Mesh, local
from launcher.train.model import shard_model
from tests.preferences.support import as_messages, pairs, write
from tests.ranks import on_ranks

BETA, GAMMA, PAIRS = 0.3, 0.7, 6
CASES = {  # the loss, whether the rows are messages, and LoRA's rank
    "sigmoid": ("sigmoid", False, None),
    "ipo": ("ipo", False, None),
    "simpo": ("simpo", False, None),
    "messages by lora": ("sigmoid", True, 4),
}


def _rows(chat):
    return [as_messages(row) if chat else row for row in pairs(PAIRS)]


def _ours(world, folder, loss, chat, rank):
    """With weights that have moved away from the reference."""
    words = (
        f"objective=dpo objective.loss={loss} objective.beta={BETA} model=hf model.path={folder} data=files "
        f"data.path={write(folder / f'{chat}.jsonl', _rows(chat))} data.chat=false data.eval_fraction=0 "
        "train.seq_len=301 train.micro_batch=1 precision=fp32 train.compile=false"
    ).split()
    words += [f"objective.gamma={GAMMA}"] * (loss == "simpo") + [f"lora.rank={rank}"] * bool(rank)
    words.append(f"train.global_batch={2 if chat else 1}")  # all the pairs, packed
    config = load_config(words)
    corpus = open_corpus(config, world, 257)
    model = shard_model(build_spec(config, 257), config, Mesh(config.mesh.fit(1), world))
    load_parameters(model.parameters, model.spec, None, model.buffers())
    model.objective.begin()
    torch.manual_seed(0)
    for weight in map(local, model.trainable.values()):
        weight += 0.02 * torch.randn_like(weight)
    weights = {name: local(weight).clone() for name, weight in model.trainable.items()}
    batch = model.batcher.cut(corpus.train.batch(1, model.batcher.rows), None)
    assert batch.counts.documents == 2 * PAIRS
    metrics = model.forward_backward(model.objective.prepare(batch), 1.0).means()
    return weights, metrics, {name: local(weight.grad) for name, weight in model.trainable.items()}


def _all_of_ours(world, folder):
    return {name: _ours(world, folder, *case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=257, initializer_range=0.1, **sizes)).save_pretrained(folder)
    ByteTokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    return on_ranks(1, _all_of_ours, folder, device="cpu")[0]


def _trainer(folder, output, loss, chat, rank):
    import peft
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental import cpo

    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token=None)
    tokenizer.pad_token = tokenizer.eos_token
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    options |= {"beta": BETA, "loss_type": loss, "max_length": 301}
    given = {"train_dataset": Dataset.from_list(_rows(chat)), "processing_class": tokenizer}
    model = AutoModelForCausalLM.from_pretrained(folder)
    if rank:
        given["peft_config"] = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    if loss == "simpo":
        args = cpo.CPOConfig(output, cpo_alpha=0, simpo_gamma=GAMMA, remove_unused_columns=False, **options)
        return cpo.CPOTrainer(model, args=args, **given)
    return trl.DPOTrainer(model, args=trl.DPOConfig(output, **options), **given)


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("case", CASES)
def test_loss_rewards_and_gradient_equal_trls(folder, ours, tmp_path, case):
    weights, metrics, gradients = ours[case]
    trainer = _trainer(folder, str(tmp_path), *CASES[case])
    trained = {
        name.removeprefix("base_model.model."): parameter
        for name, parameter in trainer.model.train().named_parameters()
        if parameter.requires_grad
    }
    assert trained.keys() == weights.keys()
    for name, parameter in trained.items():
        parameter.data.copy_(weights[name])
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    logged = (trainer._stored_metrics if case == "simpo" else trainer._metrics)["train"]
    names = {"chosen": "chosen", "rejected": "rejected", "margin": "margins", "accuracy": "accuracies"}
    for own, theirs in names.items():
        assert metrics[f"reward_{own}"] == pytest.approx(float(logged[f"rewards/{theirs}"][0]), abs=1e-5), own
    for name, parameter in trained.items():
        assert (gradients[name] - parameter.grad).norm() < 1e-5 * parameter.grad.norm(), name
