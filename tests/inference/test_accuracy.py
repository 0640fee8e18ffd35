"""`eval_accuracy` and `eval_bits_per_byte`, against plain logits."""

import json
import math
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from launcher.config.hydra.compose import load_stored_config
from launcher.kernels.loss import Logits, Vocabulary
from launcher.tracking.metrics import Metrics
from launcher.train import evaluation
from launcher.train.commands import evaluate
from tests.ranks import on_ranks
from tests.support import ROOT
from tests.train.runs import attempt

MESHES = [
    "mesh.shard=4 train.micro_batch=1",
    "mesh.shard=1 mesh.tp=2 mesh.cp=2",
    "mesh.shard=2 mesh.pp=2",
    f"mesh.shard=2 mesh.tp=2 objective=custom objective.target={ROOT}/docs/examples/research/my.py:focal "
    "objective.args.gamma=2",
]


def _hits_of_tied_logits(world):
    """Small whole numbers, so that many logits are equal, within a rank's part and across the parts."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randint(-1, 2, (rows, 3), generator=generator).float() for rows in (300, 12))
    labels, own = torch.randint(12, (300,), generator=generator), slice(3 * world.rank, 3 * world.rank + 3)
    assert len(set((hidden @ weight.T).argmax(1).div(3).long().tolist())) == 4  # each rank has some
    vocabulary = Vocabulary(weight[own], None, 3, own.start, world.host_group)
    _, hits = Logits(hidden, vocabulary, labels).scores_and_hits()
    return hits.tolist(), ((hidden @ weight.T).argmax(1) == labels).tolist()


def _evaluate_each(world, run_dir, words):
    configs = (load_stored_config(run_dir, [*words, *mesh.split()]) for mesh in MESHES)
    return [attempt(evaluate, config).value for config in configs], _hits_of_tied_logits(world)


def test_every_mesh_has_the_accuracy_of_plain_logits(trained, tmp_path):
    run_dir, export = trained
    sets = {"words": ["mesh rank shard", "ring ring step loss", "token"] * 3, "other": ["ranks of méshes"]}
    model, expected, bits = AutoModelForCausalLM.from_pretrained(export), {}, {}
    for name, texts in sets.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        documents = [torch.tensor([*text.encode(), 256]) for text in texts]
        hits = torch.cat([model(ids[None]).logits[0, :-1].argmax(1) == ids[1:] for ids in documents])
        expected[name] = hits.double().mean().item()
        nats = sum(model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in documents)
        bits[name] = nats / math.log(2) / sum(len(text.encode()) - 1 for text in texts)
    assert 0 < expected["other"] < expected["words"] < 1

    named = f"data.eval_sets=[{{name:other,path:{tmp_path}/other.jsonl}}]"
    words = [f"data.eval_path={tmp_path}/words.jsonl", named, "data.packing=fit", "run.device=cpu"]
    found, (hits, plain_hits) = on_ranks(4, _evaluate_each, run_dir, words, device="cpu")[0]
    for scores in found:
        assert scores["eval_accuracy"] == pytest.approx(expected["words"])
        assert scores["eval_accuracy/other"] == pytest.approx(expected["other"])
    for scores in found[:-1]:
        assert scores["eval_bits_per_byte"] == pytest.approx(bits["words"], rel=1e-5)
        assert scores["eval_bits_per_byte/other"] == pytest.approx(bits["other"], rel=1e-5)
    assert "eval_bits_per_byte" not in found[-1]  # a custom loss
    assert hits == plain_hits and any(hits)


def test_the_overall_loss_weighs_each_counted_set_by_its_tokens():
    def score(model, part, between_batches):
        loss, tokens = part
        metrics = Metrics()
        metrics.add("loss", loss * tokens, tokens)
        return metrics, tokens

    sets = [(None, (1.0, 30), True), ("mixed_in", (5.0, 10), True), ("apart", (9.0, 20), False)]
    with mock.patch.object(evaluation, "_score", score):
        found = evaluation.validate(
            mock.Mock(**{"objective.validate.return_value": None}), mock.Mock(sets=lambda: sets)
        )
    assert found == {"eval_loss": 2.0, "eval_tokens": 40, "eval_loss/mixed_in": 5.0, "eval_loss/apart": 9.0}
