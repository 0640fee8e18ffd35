"""What a user sees of stored runs and of the interface, as JSON.

store.py runs this on the release and the tests run it on this code, so it uses the public interface alone.
"""

import contextlib
import csv
import inspect
import io
import json
import re
import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import launcher

# Each stored run, and what tells it where its files lie now. The words are relative to the stored folder.
TEXT = ["data.path=train.jsonl", "data.eval_path=eval.jsonl"]
RUNS = {
    "adamw": TEXT,
    "muon": TEXT,
    "fp16": TEXT,
    "stream": ["data.path=train.jsonl"],
    "lora": ["data.path=chats.jsonl", "model.path=llama"],
    "norms_2d": [*TEXT, "model.path=cohere"],
    "buffer": [*TEXT, "run.trust_code=true", "model.target=buffered.py:Buffered"],
    "experts": [*TEXT, "model.path=mixture"],
    "experts_lora": [*TEXT, "model.path=mixture"],
}
TINY = "model.dim=8 model.layers=1 model.heads=2 model.kv_heads=1 model.ffn_dim=16"
SHORT = "train.steps=5 train.seq_len=16 train.global_batch=4 schedule.warmup=1 log.every=1 data=files"
SWEEP = ["-m", "optim.lr=0.01,0.03", *TINY.split(), *SHORT.split(), *TEXT, "run.dir=sweep"]

_REPEATABLE = ("step", "batch_id", "loss", "grad_norm", "lr", "tokens", "skipped", "loss_scale")


def metrics(run_dir):
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [
        {key: row[key] for key in (*_REPEATABLE, "eval_loss", "eval_tokens") if key in row} for row in rows
    ]


def overrides(name):
    return [*RUNS[name], "run.nproc=null", "run.device=cpu"]


def exported(name, folder, **form):
    """The JSON files of an export, and for each tensor its shape and a sum that depends on every value."""
    launcher.export(name, folder, overrides(name), **form)
    seen = {file.name: True for file in Path(folder).iterdir()}
    for file in Path(folder).glob("*config.json"):
        seen[file.name] = {k: v for k, v in json.loads(file.read_text()).items() if "version" not in k}
        seen[file.name].get("target_modules", []).sort()
        seen[file.name].pop("base_model_name_or_path", None)
    for file in Path(folder).glob("*.safetensors"):
        seen[file.name] = {
            key: [*tensor.shape, (tensor.flatten() @ torch.arange(tensor.numel()).cos()).item()]
            for key, tensor in load_file(file).items()
        }
    return seen


def opened(name):
    """For one process alone."""
    seen = {
        "eval": launcher.evaluate(name, overrides(name)),
        "sample": launcher.generate(name, "mesh", overrides(name), max_tokens=4, temperature=0),
        "export": exported(name, f"{name}-export"),
    }
    if name == "lora":
        seen["adapter"] = exported(name, "lora-adapter", adapter=True)
    return seen


def resumed(name, *more):
    result = launcher.Trainer(launcher.load_config([f"resume={name}", *overrides(name), *more])).run()
    summary = {key: value for key, value in asdict(result).items() if key != "mesh"}
    return {"result": summary, "metrics": metrics(name)}


def swept():
    with Path("sweep/summary.csv").open(newline="") as file:
        table = [[row["rank"], row["job"], row["status"], row["step"]] for row in csv.DictReader(file)]
    return {"table": table, "metrics": {job: metrics(f"sweep/{job}") for _, job, _, _ in table}}


def signatures():
    """The parameters of each public name, in order: name, kind and default."""
    names = {name: getattr(launcher, name) for name in launcher.__all__ if not name.endswith("Error")}
    for method in ("Trainer.run", "Share.rows", "Layout.attend", "Layout.whole"):
        owner, attribute = method.split(".")
        names[method] = getattr(names[owner], attribute)
    return {
        name: [[p.name, p.kind.name, _default(p)] for p in inspect.signature(value).parameters.values()]
        for name, value in names.items()
    }


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    if isinstance(parameter.default, int | float | str | tuple | None):
        return repr(parameter.default)
    return "optional"


def help_of(*verb):
    with (
        mock.patch.object(sys, "argv", ["launcher", *verb, "--help"]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("launcher", run_name="__main__")
    return output.getvalue()


def flags(*verb):
    text = re.sub(r"(python|torchrun.*) -m launcher", "", help_of(*verb))
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)))


def settings(words):
    """The config that the words give, by dotted key, with the current folder as a dot."""
    text = json.dumps(asdict(launcher.load_config(words))).replace(str(Path.cwd()), ".")
    flat = {}
    for group, value in json.loads(text).items():
        if isinstance(value, dict):
            flat |= {f"{group}.{key}": leaf for key, leaf in value.items()}
        else:
            flat[group] = value
    return flat
