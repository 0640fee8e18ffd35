"""`eval` gives transformers' loss on each example alone, over generated layouts, lengths and packings."""

import json
import random
from itertools import product

import pytest
import torch
import transformers

import launcher
from launcher.cli.subcommands import config_to_score
from launcher.train.commands import evaluate
from tests.data.test_tokenizers import make_tokenizer
from tests.ranks import on_ranks
from tests.train.runs import attempt

POSITIONS = 400  # more than the default train.seq_len
LAYOUTS = ("text", "pairs", "messages", "masked ids")


def example(layout, rng, length, tokenizer):
    """Return a record, and its ids and labels by transformers' tokenizer."""
    prompt, answer = ("".join(rng.choices("bcdfg", k=count)) for count in (length, rng.randint(2, 9)))
    if layout == "text":
        ids = [*tokenizer.encode(prompt), tokenizer.eos_token_id]
        return {"text": prompt}, ids, ids
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    before = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    head, tail = (tokenizer.encode(text, add_special_tokens=False) for text in (before, f"{answer}<stop>"))
    ids, labels = head + tail, [-100] * len(head) + tail
    records = {"pairs": {"prompt": prompt, "completion": answer}, "messages": {"messages": turns}}
    return records.get(layout, {"input_ids": ids, "labels": labels}), ids, labels


def write_examples(file, layout, lengths, tokenizer, model, limit=POSITIONS):
    """Return the mean loss and the number of scored tokens, when the model reads `limit` at most."""
    rng, total, count = random.Random(file.name), 0.0, 0
    with file.open("w") as lines:
        for length in lengths:
            record, ids, labels = example(layout, rng, length, tokenizer)
            lines.write(json.dumps(record) + "\n")
            if scored := sum(label != -100 for label in labels[1:limit]):
                loss = model(torch.tensor([ids[:limit]]), labels=torch.tensor([labels[:limit]])).loss
                total, count = total + loss.item() * scored, count + scored
    return total / count, count


def _evaluate_each(world, commands):
    return [attempt(evaluate, config_to_score([*words, "run.device=cpu"], None)) for words in commands]


def test_a_model_a_run_and_its_export_are_scored_on_whole_examples(tmp_path):
    folder = make_tokenizer(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"vocab_size": len(tokenizer), "max_position_embeddings": POSITIONS, "initializer_range": 0.5}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    base.save_pretrained(folder)
    write_examples(tmp_path / "train.jsonl", "pairs", [5] * 8, tokenizer, base)
    data, run = ["data=files", f"data.path={tmp_path}/train.jsonl"], tmp_path / "run"
    words = f"model=hf model.path={folder} train.steps=1 train.seq_len=64 run.dir={run} run.device=cpu"
    assert on_ranks(1, _train, [*data, *words.split()], device="cpu") == ["completed"]
    export = launcher.export(run, tmp_path / "export")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(export)

    # No run is given plain text with `concat`, which asks for the windows that it would train on.
    rng, cases = random.Random(0), []
    subjects = [([folder, "data=files"], base), ([str(run)], tuned), ([str(export), "data=files"], tuned)]
    for number, (layout, packing) in enumerate(product(LAYOUTS, ["auto", "concat", "fit", "none"])):
        (subject, model), file = subjects[(number + 2) % 3], tmp_path / f"{number}.jsonl"
        lengths = [rng.randint(1, rng.choice([20, 120, 350])) for _ in range(6)] + [300]
        expected = write_examples(file, layout, lengths, tokenizer, model)
        cases.append(([*subject, f"data.eval_path={file}", f"data.packing={packing}"], expected))
    for more, limit in [([], POSITIONS), (["train.seq_len=256"], 256), (["data.packing=concat"], POSITIONS)]:
        file = tmp_path / f"cut-{len(cases)}.jsonl"
        expected = write_examples(file, "pairs", [10, 300, *range(385, 396, 2), 500], tokenizer, base, limit)
        cases.append(([folder, "data=files", f"data.eval_path={file}", *more], expected))

    outcomes = on_ranks(1, _evaluate_each, [words for words, _ in cases], device="cpu")[0]
    for (words, (loss, count)), outcome in zip(cases, outcomes, strict=True):
        assert outcome.value["eval_tokens"] == count, words
        assert outcome.value["eval_loss"] == pytest.approx(loss, rel=1e-5), words
        assert ("seq_len" in outcome.output or "max_length" in outcome.output) >= ("cut-" in words[2]), words


def _train(world, words):
    return launcher.Trainer(launcher.load_config(words)).run().status
