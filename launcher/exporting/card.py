"""The model card of an export: where the model comes from, how it scores, and how to load it.

It is meant to be published. So it shows only the keys that are listed here, and of a path only its last part.
"""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from launcher.checkpoint.state import Checkpoint
from launcher.common.errors import UsageError
from launcher.common.redaction import redact
from launcher.config.parse import flatten
from launcher.storage import journal
from launcher.storage.files import location
from launcher.storage.results import read_task_records
from launcher.storage.rundir import locate, read_stored_config
from launcher.storage.secrets import MARK
from launcher.tracking.ranking import brief, is_number

Stage = dict[str, Any]  # a stored config, by dotted keys

CARD, BASE_CARD = "README.md", "BASE_MODEL_README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_OBJECTIVES = {"lm": "next-token prediction", "dpo": "DPO", "grpo": "GRPO", "distill": "distillation"}
_KEYS = (
    *("train.seq_len", "train.global_batch", "optim.name", "optim.lr", "optim.weight_decay", "schedule.name"),
    *("precision.param_dtype", "seed", "lora.rank", "lora.alpha", "lora.quantize"),
)
_KEYS_OF = {
    "dpo": ("objective.loss", "objective.beta"),
    "grpo": ("objective.group_size", "objective.advantage", "objective.beta", "rollout.max_tokens"),
    "distill": (
        "objective.divergence",
        "objective.temperature",
        "objective.ce_weight",
        "objective.on_policy",
    ),
}
_MOST_STAGES = 100


def write_card(
    folder: Path, checkpoint: Checkpoint, *, is_adapter: bool, average: int, is_loadable: bool
) -> None:
    """Write README.md into an export. Any README of the base model is kept under another name."""
    stages, of_base = _stages(checkpoint), _metadata(folder / CARD)
    if (folder / CARD).exists() and "meshlaunch" not in _texts(of_base.get("tags")):
        (folder / CARD).replace(folder / BASE_CARD)
    first = stages[0][0]
    base = first.get("model.path") if first.get("model.pretrained") else None
    on_hub = _hub_name(base) or next(filter(_hub_name, _texts(of_base.get("base_model"))), None)
    licence = {
        key: of_base[key] for key in ("license", "license_name", "license_link") if _texts(of_base.get(key))
    }
    data = ModelCardData(
        base_model=on_hub,
        datasets=sorted({name for stage, _ in stages for name in map(_hub_name, _sources(stage)) if name})
        or None,
        library_name=("peft" if is_adapter else "transformers") if is_loadable else None,
        pipeline_tag="text-generation",
        tags=[
            "meshlaunch",
            *dict.fromkeys(
                stage["objective.name"] for stage, _ in stages if stage.get("objective.name") in _KEYS_OF
            ),
        ],
        **licence,
    )
    lines = [f"# {_text(_run_name(checkpoint))}", "", _origin(base, on_hub, licence, is_adapter)]
    if (folder / BASE_CARD).exists():
        lines[-1] += f" The base model's own card is [{BASE_CARD}]({BASE_CARD})."
    lines += ["", "## Training"]
    if first.get("train.init_from"):
        lines += [
            "",
            f"It began from the run {_named(first['train.init_from'])}, which is no longer at hand.",
        ]
    for number, (stage, step) in enumerate(stages, 1):
        lines += _describe_stage(number, stage, step)
    if average > 1:
        lines += [
            "",
            f"The weights are the mean of the last {average} checkpoints. That mean has not been scored.",
        ]
    else:
        lines += _describe_scores(checkpoint)
    lines += _describe_use(checkpoint.chat, is_adapter, is_loadable)
    (folder / CARD).write_text(redact(f"---\n{data.to_yaml()}\n---\n\n" + "\n".join(lines) + "\n"), "utf-8")


def _run_name(checkpoint: Checkpoint) -> str:
    return locate(checkpoint.path)[0].path.resolve().name


def _stages(checkpoint: Checkpoint) -> list[tuple[Stage, int]]:
    """Return the config and the steps of each run that led to the checkpoint, as far as they still exist."""
    stages = [(flatten(checkpoint.config), checkpoint.progress.step)]
    with suppress(UsageError, OSError):
        while stages[0][0].get("train.init_from") and len(stages) < _MOST_STAGES:
            run, named = locate(location(stages[0][0]["train.init_from"]))
            saved = named or run.newest_checkpoint()
            if saved is None:
                break
            stages.insert(0, (flatten(read_stored_config(saved)), Checkpoint.read(saved).progress.step))
    return stages


def _metadata(card: Path) -> dict[str, Any]:
    """Return the front matter of a card, or nothing if it has none that can be read."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        return ModelCard(card.read_text("utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    return {}


def _origin(base: str | None, on_hub: str | None, licence: dict[str, Any], is_adapter: bool) -> str:
    if not base:
        return "This language model was trained from scratch with meshlaunch."
    name = _named(base)
    if on_hub and on_hub != base:
        name += f", which comes from {_code(on_hub)}"
    terms = "The base model states no licence; find out its terms before you publish this one."
    if "license" in licence:
        stated = ", ".join(_texts(licence.get("license_name") or licence["license"]))
        terms = f"The base model's licence is {_code(stated)}."
    return (
        f"This {'LoRA adapter' if is_adapter else 'model'} was trained with meshlaunch from {name}. {terms}"
    )


def _describe_stage(number: int, stage: Stage, step: int) -> list[str]:
    objective = stage.get("objective.name") or "lm"
    sources = ", ".join(map(_named, _sources(stage))) or "the built-in demo text, or a Dataset from Python"
    rows = {"data": sources, "steps": f"{step:,}"}
    if stage.get("teacher.path"):
        rows["teacher"] = _named(stage["teacher.path"])
    targets = [
        entry.get("target") if isinstance(entry, dict) else entry
        for entry in stage.get("objective.rewards") or ()
    ]
    if targets:
        rows["rewards"] = ", ".join(map(_named, targets))
    for key in (*_KEYS_OF.get(objective, ()), *_KEYS):
        if stage.get(key) is not None:
            rows[_code(key)] = _code(stage[key])
    title = f"### Stage {number}: {_OBJECTIVES.get(objective, 'a custom objective')}"
    return [
        "",
        title,
        "",
        "| setting | value |",
        "|---|---|",
        *(f"| {key} | {value} |" for key, value in rows.items()),
    ]


def _sources(stage: Stage) -> list[str]:
    parts = stage.get("data.mix") or [{"path": stage.get("data.path")}]
    return [str(part["path"]) for part in parts if part.get("path")]


def _describe_scores(checkpoint: Checkpoint) -> list[str]:
    run, step = locate(checkpoint.path)[0], checkpoint.progress.step
    rows: dict[str, str] = {}
    for record in journal.records(run.metrics_file, having="eval_loss"):
        if record.get("step") == step:
            names = [name for name in record if name.startswith("eval_") and is_number(record[name])]
            if "eval_reward" in record:  # then the loss is only its negative
                names = [name for name in names if not name.startswith("eval_loss")]
            rows = {_code(name): brief(record[name]) for name in names}
    for tasks in read_task_records(run):
        for score in tasks.scores if tasks.step == step else ():
            error = f" ± {brief(score.stderr)}" if score.stderr else ""
            method = f"{score.fewshot or 0}-shot, {score.samples} examples, lm-eval {_code(tasks.lm_eval)}"
            rows[f"{_code(score.task)} {_code(score.metric)} ({method})"] = brief(score.value) + error
    if not rows:
        return []
    note = "The `eval_` metrics are measured on the last stage's own validation data."
    return [
        "",
        "## Scores",
        "",
        "| metric | value |",
        "|---|---|",
        *(f"| {name} | {value} |" for name, value in rows.items()),
        "",
        note,
    ]


def _describe_use(is_chat: bool, is_adapter: bool, is_loadable: bool) -> list[str]:
    if not is_loadable:
        return ["", "## Use", "", "The safetensors files hold the state dict of the model's own class."]
    loader = (
        "from peft import AutoPeftModelForCausalLM"
        if is_adapter
        else "from transformers import AutoModelForCausalLM"
    )
    inputs = 'tokenizer("Once upon a time", return_tensors="pt")'
    if is_chat:
        messages = '[{"role": "user", "content": "Hello!"}]'
        inputs = f'tokenizer.apply_chat_template({messages}, add_generation_prompt=True, return_tensors="pt")'
    code = [
        loader,
        "from transformers import AutoTokenizer",
        "",
        'name = "."  # this folder, or its name on the hub',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = {loader.split()[-1]}.from_pretrained(name)",
        f"inputs = {inputs}",
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))",
    ]
    return ["", "## Use", "", "```python", *code, "```"]


def _texts(value: Any) -> list[str]:
    return [
        item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str) and item
    ]


def _hub_name(name: Any) -> str | None:
    """Return the name if it is one on the hub. A run has made the paths of local files absolute."""
    name = str(name or "").removeprefix("hf://datasets/")
    return name if _HUB_NAME.fullmatch(name) and not Path(name).exists() else None


def _named(path: Any) -> str:
    """Return a hub name, or the last part of a path or a URL, as code."""
    last = PurePosixPath(MARK.sub("…", str(path)).partition("?")[0]).name.rpartition("@")[2]
    return _code(_hub_name(path) or last)


def _code(value: Any) -> str:
    """Return a value as a span of code, in which no character has a meaning to Markdown or to a table."""
    return "`" + (brief(value).replace("`", "'").replace("|", "¦") or " ") + "`"


def _text(value: str) -> str:
    return "".join(
        letter if letter.isalnum() or letter in " -." else f"&#{ord(letter)};" for letter in brief(value)
    )
