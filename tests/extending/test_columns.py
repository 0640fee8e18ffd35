"""`objective.columns`: numeric columns reach a custom objective beside their tokens, on any mesh."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import launcher
from launcher.common.errors import UsageError
from launcher.data.builder import DatasetBuilder
from launcher.data.corpus import open_corpus
from launcher.data.order.stream import ReaderGroup
from launcher.data.sequences import IGNORE
from launcher.modeling.build import build_spec
from launcher.objectives.base import build_objective
from launcher.train.step import TrainStep
from tests.data.support import write_jsonl
from tests.extending.user import TARGET
from tests.parallel.cases import build, run_cases
from tests.ranks import on_ranks
from tests.reference import PlainLayout, plain_network, relative_error

VOCAB = 64
MESHES = ["mesh.cp=2", "mesh.pp=2", "mesh.tp=2", "mesh=fsdp"]


def examples(count):
    """Return examples whose first token tells their weight, and in which each token tells its own value."""
    rng, records = random.Random(0), []
    for _ in range(count):
        ids = [rng.randrange(1, VOCAB) for _ in range(rng.randint(2, 19))]
        records.append(
            {"input_ids": ids, "weight": ids[0] / 8 - 1, "per token": [token / 4 for token in ids]}
        )
    return records


def configure(file, *words, columns=("weight", "per token")):
    base = f"objective=custom objective.target={TARGET}.weighted data=files data.path={file} precision=fp32"
    model = f"model.dim=32 model.layers=2 model.ffn_dim=64 model.vocab_size={VOCAB} model.init_std=0.1"
    data = "data.eval_fraction=0 train.seq_len=24 train.global_batch=4 train.micro_batch=1"
    config = launcher.load_config([*f"{base} {model} {data}".split(), *words])
    return replace(config, objective=replace(config.objective, columns=list(columns)))


def opened(config):
    return closing(DatasetBuilder(config, VOCAB * 5, ReaderGroup()).corpus())


def by_plain_torch(config, records):
    network, losses = plain_network(build_spec(config, VOCAB)), []
    for record in records:
        ids = torch.tensor(record["input_ids"])
        logits = network.lm_head(network(ids[None], PlainLayout(torch.arange(len(ids))[None])))[0]
        entropies = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        losses.append(entropies * record["weight"] * torch.tensor(record["per token"][1:]))
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item(), {name: parameter.grad.numpy() for name, parameter in network.named_parameters()}


def one_step(world, config, gradients):
    corpus, model = open_corpus(config, world, VOCAB), build(world, config)
    batch = model.batcher.cut(corpus.train.batch(1, model.batcher.rows), world.host_group)
    loss, _, _ = TrainStep(model, config).forward_backward(batch, 1)
    return loss, max(relative_error(p.grad, torch.tensor(gradients[n])) for n, p in model.trainable.items())


def test_a_weighted_loss_equals_plain_torch_on_every_mesh(tmp_path):
    records = examples(11)
    file = write_jsonl(tmp_path / "a.jsonl", records)
    with opened(configure(file, "data.packing=fit")) as corpus:
        epoch = ["data.packing=fit", f"train.global_batch={corpus.sizes[0].sequences}"]
    loss, gradients = by_plain_torch(configure(file), records)
    jobs = {mesh: (one_step, configure(file, *epoch, mesh), gradients) for mesh in MESHES}
    for rank in on_ranks(2, run_cases, jobs, timeout=200):
        for mesh, (found, error) in rank.items():
            assert found == pytest.approx(loss, rel=1e-5) and error < 1e-5, mesh


@pytest.mark.parametrize(
    "words",
    [
        "data.packing=concat",
        "data.packing=fit data.overlong=split train.seq_len=8",
        "data.packing=none data.overlong=truncate train.seq_len=8",
        "data.streaming=true data.stream_block=200",
    ],
)
def test_each_label_keeps_its_value_in_training_and_validation(tmp_path, words):
    file = write_jsonl(tmp_path / "a.jsonl", examples(200))
    with opened(configure(file, "data.eval_fraction=0.1", *words.split())) as corpus:
        batches = [corpus.train.batch(step, range(4)) for step in range(1, 30)]
        batches.append(corpus.validation.take(range(len(corpus.validation))))
    for rows in batches:
        is_label = rows.labels != IGNORE
        assert np.array_equal(rows.columns["per token"][is_label], rows.labels[is_label] / 4)
        opens = is_label & (rows.positions == 0)
        if "none" in words:  # each document begins its example
            assert np.array_equal(rows.columns["weight"][opens], rows.tokens[opens] / 8 - 1)


def test_a_listed_column_has_no_other_meaning_and_may_be_a_csv_cell(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("prompt,completion,weight,label\nq,a,0,false\nq,b,2.5,true\n")
    with opened(
        configure(file, "data.packing=none", "data.shuffle=false", columns=["weight", "label"])
    ) as corpus:
        rows = corpus.train.batch(1, range(2))
    is_label = rows.labels != IGNORE
    assert rows.columns["weight"][is_label].tolist() == [0, 0, 2.5, 2.5]
    assert rows.columns["label"][is_label].tolist() == [0, 0, 1, 1]


def test_an_edited_value_is_a_change_of_the_data(tmp_path):
    records = examples(8)
    with opened(configure(write_jsonl(tmp_path / "a.jsonl", records))) as corpus:
        position = corpus.train.position(0)
    records[3]["weight"] += 1
    edited = opened(configure(write_jsonl(tmp_path / "a.jsonl", records)))
    with edited as corpus, pytest.raises(UsageError, match="The content of data"):
        corpus.train.seek(0, position)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "line 1: it has no 'weight'"),
        ({"text": "a", "weight": "heavy"}, "takes finite numbers"),
        ({"text": "a", "weight": 1e60}, "takes finite numbers"),
        ({"text": "a", "weight": [1, 2]}, "needs input_ids"),
        ({"input_ids": [1, 2, 3], "weight": [1, 2]}, "3 input_ids and 2 weight"),
    ],
)
def test_a_value_that_cannot_be_used_is_refused(tmp_path, record, message):
    with pytest.raises(UsageError, match=message):
        opened(configure(write_jsonl(tmp_path / "a.jsonl", [record]), columns=["weight"]))


def test_columns_that_are_not_listed_or_not_read_are_refused():
    with pytest.raises(UsageError, match=r"objective\.columns=\[weight,per token\]"):
        build_objective(configure("a.jsonl", columns=["weight"])).check(
            torch.device("cpu"), cuts_documents=True
        )
    with pytest.raises(UsageError, match=r"objective=lm reads no objective\.columns"):
        launcher.load_config(["objective.columns=[weight]"])
