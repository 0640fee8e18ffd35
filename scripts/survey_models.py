"""Try every causal model type of the installed transformers, at the size of its default config.

    python scripts/survey_models.py RESULTS.jsonl [TYPE ...] [--seconds 60] [--jobs 1]

Each type goes through what a run does before it loads weights, in a process of its own. Types that
RESULTS.jsonl already has are not tried again. It ends by printing the figures of docs/models.md.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from launcher.common.errors import UsageError, first_line
from launcher.config.hydra.compose import load_config
from launcher.config.mesh import MeshShape
from launcher.config.schema import Config
from launcher.modeling.hf.spec import hf_spec
from launcher.modeling.source import language_config
from launcher.train.model import check_techniques

Result = dict[str, Any]

PACKED, UNPACKED, REFUSED = "packed, and with CP", "only unpacked", "refused"
NO_CONFIG, FAILED = "no default config to try", "crashed, or ran out of time or memory"
MEMORY = 6 * 2**30  # resident, for each process
POPULAR = {
    "Llama": ["llama", "llama4"],
    "Mistral": ["mistral", "mixtral", "mistral3"],
    "Qwen": ["qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"],
    "Gemma": ["gemma2", "gemma3", "gemma3n", "gemma4"],
    "DeepSeek": ["deepseek_v2", "deepseek_v3"],
    "GLM": ["glm4", "glm4_moe"],
    "OpenAI": ["gpt2", "gpt_oss"],
    "Phi": ["phi", "phi3"],
    "OLMo": ["olmo2", "olmo3", "olmoe"],
    "Granite": ["granite", "granitemoe", "granitemoehybrid"],
    "others": ["gpt_neox", "smollm3", "nemotron_h", "falcon_h1", "lfm2", "mamba2"],
}
# Some default configs leave out a number that every published one states.
MISSING = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_group": 1, "topk_group": 1}


def save_default_config(kind: str, folder: str) -> None:
    """Without attention dropout, which a user who packs turns off."""
    settings = transformers.AutoConfig.for_model(kind)
    text = language_config(settings)
    for key, value in list(vars(text).items()):
        if re.search("att.*drop", key) and isinstance(value, float):
            setattr(text, key, 0.0)
        elif value is None and key in MISSING:
            setattr(text, key, MISSING[key])
    settings.save_pretrained(folder)


def try_type(kind: str, config: Config) -> Result:
    assert config.model.path
    try:
        save_default_config(kind, config.model.path)
    except Exception as error:
        return {"outcome": NO_CONFIG, "reason": first_line(error)}
    try:
        spec = hf_spec(config, 0)
    except UsageError as error:
        return {"outcome": REFUSED, "reason": str(error)}
    try:
        check_techniques(spec, config, MeshShape(tp=2))
        takes_tp = True
    except UsageError:
        takes_tp = False
    return {
        "outcome": UNPACKED if spec.no_packing_reason else PACKED,
        "reason": spec.no_packing_reason,
        "tp": takes_tp,
        "pp": spec.plan.stage is not None,
        "ep": spec.moe is not None,
    }


def work(kind: str, config: Config, pipe: Connection) -> None:
    try:
        pipe.send(try_type(kind, config))
    except Exception as error:
        pipe.send({"outcome": FAILED, "reason": f"{type(error).__name__}: {first_line(error)}"})


class Trial:
    """A fork, so that torch and transformers are imported once."""

    def __init__(self, kind: str, config: Config) -> None:
        self.kind, self.start, self.folder = kind, time.monotonic(), tempfile.TemporaryDirectory()
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        config = replace(config, model=replace(config.model, path=self.folder.name))
        self.process = multiprocessing.get_context("fork").Process(target=work, args=(kind, config, theirs))
        self.process.start()
        theirs.close()

    def is_over(self, seconds: float) -> bool:
        try:
            pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        except OSError:  # it has ended
            return True
        if self.pipe.poll() or time.monotonic() > self.start + seconds:
            return True
        return pages * os.sysconf("SC_PAGE_SIZE") > MEMORY

    def finish(self) -> Result:
        result = {"outcome": FAILED, "reason": "out of time or memory"}
        if self.pipe.poll():
            try:
                result = self.pipe.recv()
            except EOFError:
                result["reason"] = "its process died"
        self.process.kill()
        self.process.join()
        self.folder.cleanup()
        return {"type": self.kind, **result, "seconds": round(time.monotonic() - self.start, 1)}


def survey(kinds: list[str], file: Path, seconds: float, jobs: int) -> None:
    config = load_config(["model=hf", "model.path=.", "model.pretrained=false", "train.seq_len=32"])
    running: list[Trial] = []
    while kinds or running:
        while kinds and len(running) < jobs:
            running.append(Trial(kinds.pop(0), config))
        wait([trial.pipe for trial in running], timeout=1)
        for trial in [x for x in running if x.is_over(seconds)]:
            running.remove(trial)
            line = json.dumps(trial.finish() | {"transformers": transformers.__version__})
            with file.open("a") as results:
                print(line, file=results)
            print(line, flush=True)


def read(file: Path) -> dict[str, Result]:
    """Those of the installed transformers."""
    results = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {x["type"]: x for x in results if x["transformers"] == transformers.__version__}


def print_tables(results: dict[str, Result]) -> None:
    causal = [result for kind, result in results.items() if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    counts = Counter(result["outcome"] for result in causal)
    print(f"\n| of {len(causal)} types in transformers {transformers.__version__} | types |\n|---|---|")
    for outcome in (PACKED, UNPACKED, REFUSED, NO_CONFIG, FAILED):
        print(f"| {outcome} | {counts[outcome]} |")
    for key in ("tp", "pp", "ep"):
        print(f"| take `mesh.{key}` | {sum(result.get(key, False) for result in causal)} |")
    print("\n| family | types, and what each takes beside FSDP and HSDP |\n|---|---|")
    for family, kinds in POPULAR.items():
        if cells := [f"`{kind}` ({describe(results[kind])})" for kind in kinds if kind in results]:
            print(f"| {family} | {', '.join(cells)} |")


def describe(result: Result) -> str:
    takes = [key.upper() for key in ("tp", "pp", "ep") if result.get(key)]
    first = "CP" if result["outcome"] == PACKED else result["outcome"]
    return ", ".join([first, *takes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", help="all, unless some are named")
    parser.add_argument("--seconds", type=float, default=60, help="the limit for each type")
    parser.add_argument("--jobs", type=int, default=1, help="types to try at once")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    popular = [kind for kinds in POPULAR.values() for kind in kinds]
    kinds, done = (
        dict.fromkeys(args.types or [*popular, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]),
        read(args.results),
    )
    survey([kind for kind in kinds if kind not in done], args.results, args.seconds, max(1, args.jobs))
    print_tables(read(args.results))


if __name__ == "__main__":
    main()
