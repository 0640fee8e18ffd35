"""Write stored/ again from a checkout of the release: python tests/released/store.py CHECKOUT

It holds runs that the release stopped after two steps, their data and token cache, and in expected/ what
the release then made of them and of its own documentation.
"""

import contextlib
import itertools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/run/stored")  # configs hold absolute paths, and these say nothing of a machine
VERBS = ("preview", "plan", "verify", "eval", "generate", "export", "report")

BUFFERED = '''"""A model with a buffer that its constructor draws, and which the release does not save."""

import torch
from torch import nn


class Buffered(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, 4)
        self.blocks = nn.ModuleList([nn.Linear(4, 4)])
        self.register_buffer("places", torch.randn(32, 4))

    def forward(self, tokens, layout):
        x = self.tokens(tokens) + self.places[layout.positions]
        return self.blocks[0](x) @ self.tokens.weight.T
'''


def write_inputs():
    import torch
    import transformers

    rng, words = random.Random(0), ["mesh", "rank", "shard", "ring", "step", "loss", "tökén", "row"]

    def text():
        return " ".join(rng.choices(words, k=rng.randint(1, 5)))

    def chat():
        return [{"role": "user", "content": rng.choice(words)}, {"role": "assistant", "content": text()}]

    rows = {
        "train": [{"text": text()} for _ in range(60)],
        "eval": [{"text": text()} for _ in range(4)],
        "chats": [{"messages": chat()} for _ in range(20)],
    }
    for name, values in rows.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(value)}\n" for value in values))
    Path("buffered.py").write_text(BUFFERED)

    torch.manual_seed(0)
    shape = {"vocab_size": 257, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    shape |= {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None, "initializer_range": 0.3}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)).save_pretrained("llama")
    cohere = transformers.CohereConfig(**shape, use_qk_norm=True)
    transformers.CohereForCausalLM(cohere).save_pretrained("cohere")
    mixture = transformers.Qwen3MoeConfig(
        **shape, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    )
    transformers.Qwen3MoeForCausalLM(mixture).save_pretrained("mixture")


def launch(*words):
    subprocess.run([sys.executable, "-m", "launcher", *words], check=True)


def start_runs(observe):
    stream = "data.streaming=true data.stream_lanes=2 data.stream_block=48 data.eval_fraction=0.05"
    published = "model=hf data.tokenizer=bytes"
    runs = {
        "adamw": f"{observe.TINY} run.nproc=2 eval.every=2",
        "muon": f"{observe.TINY} optim=muon schedule=wsd model.tie_embeddings=false",
        "fp16": f"{observe.TINY} precision=fp16 model.init_std=1 train.steps=4",  # step 1 overflows
        "stream": f"{observe.TINY} {stream} run.nproc=2",
        "lora": f"{published} lora.rank=2 data.packing=fit data.eval_fraction=0.2 train.seq_len=64",
        "norms_2d": f"{published} optim=muon optim.weight_decay=0",  # the release decays these norms
        "buffer": "model=custom",
        # The release balances no experts, and neither LoRA nor Muon reaches them.
        "experts": f"{published} model.pretrained=false optim=muon",
        "experts_lora": f"{published} lora.rank=2",
    }
    for name, words in runs.items():
        words = f"{observe.SHORT} optim.lr=0.02 train.stop_at=2 run.dir={name} {words}".split()
        launch(*{word.partition("=")[0]: word for word in words}.values(), *observe.RUNS[name])
    launch(*observe.SWEEP, "train.stop_at=2", "checkpointing.keep=1")
    first_job = [word.replace(",0.03", "") for word in observe.SWEEP]
    launch(*first_job, "checkpointing.keep=1")


def documented(checkout, first_run):
    """The overrides of each command line in the release's documentation; of a sweep, those of each job."""
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    for name, value in re.findall(r'^([A-Z]+)="(.*)"$', text, re.MULTILINE)[::-1]:
        text = text.replace(f"${name}", value)
    for line in re.findall(r"^(?:\$ )?(?:python|torchrun .*?) -m launcher (.*)", text, re.MULTILINE):
        words = shlex.split(line.replace("runs/first", first_run), comments=True)
        if "--config-dir" in words or any(word.startswith("hydra") for word in words):
            continue  # these say more than the config of a run
        pairs = [word.partition("=") for word in words if "=" in word]
        yield from itertools.product(*([f"{key}={v}" for v in values.split(",")] for key, _, values in pairs))


def interface(observe, checkout, verbs=VERBS, first_run="adamw"):
    defaults = observe.settings([])

    def changes(commands):
        configs = {}
        for words in commands:
            with contextlib.suppress(
                observe.launcher.UsageError
            ):  # it needs a run or a file that is not here
                configs[shlex.join(words)] = observe.settings(list(words))
        return {
            line: {key: value for key, value in config.items() if value != defaults.get(key)}
            for line, config in configs.items()
        }

    files = {"model": "models/*.yaml", "recipe": "recipes/*.yaml"}
    files |= {folder.name: f"conf/{folder.name}/*.yaml" for folder in checkout.glob("conf/*/")}
    options = sorted(f"{group}={file.stem}" for group in files for file in checkout.glob(files[group]))
    needs = {"model=hf": "model.path=llama", "model=llama": "model.path=llama"}
    needs |= {"model=custom": "model.target=buffered.py:Buffered"}
    wants_data = ("data=files", "data=hub", "recipe=sft", "recipe=lora", "recipe=dpo", "recipe=long_context")
    needs |= dict.fromkeys((*wants_data, "recipe=tinyshakespeare"), "data.path=train.jsonl")
    return {
        "signatures": observe.signatures(),
        "flags": {verb: observe.flags(*verb.split()) for verb in ("", *verbs)},
        "defaults": defaults,
        "options": changes([option, *needs.get(option, "").split()] for option in options),
        "commands": changes(documented(checkout, first_run)),
    }


def snippets(checkout):
    pages = (checkout / "docs" / name for name in ("python-api.md", "configuration.md"))
    return re.findall(r"```(?:python|yaml)\n(.*?)```", "".join(map(Path.read_text, pages)), re.DOTALL)


def begin(checkout):
    """Make this process and its children work in an empty folder, with the release's code."""
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    os.chdir(WORK)
    os.environ.update(PYTHONPATH=str(checkout), MESHLAUNCH_CACHE=str(WORK / "cache"), OMP_NUM_THREADS="1")
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", CUDA_VISIBLE_DEVICES="")
    sys.path.insert(0, str(checkout))


def keep(name):
    """Copy what the release has written into the folder of that name. Return it."""
    stored = HERE / name
    shutil.rmtree(stored, ignore_errors=True)
    # The cache's `hashes` go by the times of files, and Hydra's multirun.yaml names the checkout.
    left_out = shutil.ignore_patterns("hashes", "multirun.yaml", "*.lock", "__pycache__")
    shutil.copytree(WORK, stored, symlinks=True, ignore=left_out)
    return stored


def write_expected(stored, expected):
    (stored / "expected").mkdir()
    for name, value in expected.items():
        text = re.sub(r"\[[^][{}]*]", _on_one_line, json.dumps(value, indent=1))
        (stored / "expected" / f"{name}.json").write_text(f"{text}\n")


def main(checkout):
    begin(checkout)
    import observe

    write_inputs()
    start_runs(observe)
    stored = keep("stored")
    shutil.copytree(checkout / "docs/examples", stored / "examples", ignore=shutil.ignore_patterns("__*"))

    expected = {"interface": interface(observe, checkout), "snippets": snippets(checkout)}
    for name in observe.RUNS:
        expected[name] = {"opened": observe.opened(name), "resumed": observe.resumed(name)}
    launch(*observe.SWEEP)
    expected["sweep"] = observe.swept()
    write_expected(stored, expected)


def _on_one_line(match):
    return re.sub(r"\n *", " ", match[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
