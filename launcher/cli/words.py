"""What the first word of a verb stands for: a run, an export, a prompt, or an override."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.checkpoint.best import at_best
from launcher.common.errors import UsageError
from launcher.config.hydra.compose import load_config, load_stored_config
from launcher.config.hydra.overrides import YAML_SUFFIXES, from_mapping
from launcher.config.paths import expanded
from launcher.config.schema import Config
from launcher.storage.files import Location, location
from launcher.storage.remote import is_url


def names_a_run(word: str) -> bool:
    if is_url(word) or Path(expanded(word)).is_dir():  # the folder of a sweep's job may have = in its name
        return True
    return "=" not in word and not word.startswith("~") and not word.lower().endswith(YAML_SUFFIXES)


def config_to_score(words: list[str], config_dir: str | None, *, best: bool = False) -> Config:
    """Return the config of a run, or one whose `model.path` is scored as it is."""
    config = _run_or_model(words, config_dir, best)
    is_stated = any(word.lstrip("+").startswith("train.seq_len=") for word in words)
    if is_stated and not (config.eval.max_length or config.eval.tasks):  # even if it is the default's value
        return replace(config, eval=replace(config.eval, max_length=config.train.seq_len))
    return config


def _run_or_model(words: list[str], config_dir: str | None, best: bool) -> Config:
    if words and names_a_run(words[0]):
        folder = location(expanded(words[0]))
        if not _is_model(folder):
            config = load_stored_config(words[0], words[1:], config_dir=config_dir)
            return at_best(config) if best else config
        path = from_mapping({"model.path": str(folder)})[0].input_line
        words = [*words[1:], "model=hf", str(path)]
    if best:
        raise UsageError("--best chooses among a run's checkpoints; name a RUN_DIR first, or leave it out.")
    config = load_config(words, config_dir=config_dir)
    if config.resume not in ("auto", "never") or config.train.init_from:
        raise UsageError("To score a run, name it first: python -m launcher eval RUN_DIR.")
    if not (config.model.path and config.model.pretrained):
        raise UsageError(
            "eval scores a RUN_DIR, an export's folder, or the weights of model=hf model.path=NAME."
        )
    data = config.data
    if data.source == "stdlib" and not (data.eval_path or data.eval_sets or config.eval.tasks):
        raise UsageError(
            "A model with no run has no data; add data=files data.eval_path=FILE, or eval.tasks=[NAME]."
        )
    return config


def _is_model(folder: Location) -> bool:
    """Return True if the folder holds a model or an adapter, and not a run."""
    with suppress(OSError):  # opening it as a run names the cause
        is_run = (folder / "config.yaml").exists()
        return not is_run and any((folder / name).exists() for name in ("config.json", "adapter_config.json"))
    return False


def split_prompt(words: list[str], file: str | None, out: str | None) -> tuple[str | None, list[str]]:
    """The prompt of `generate`, or None if a `file` has them, and the overrides."""
    if file is not None:
        if words and names_a_run(words[0]):
            raise UsageError(f"{words[0]!r} is not key=value; give a PROMPT or --prompts FILE, not both.")
        return None, words
    if out is not None:
        raise UsageError("--out is for the answers to --prompts FILE; add that, or leave it out.")
    if not words:
        raise UsageError("generate needs a PROMPT after RUN_DIR, or --prompts FILE.")
    return words[0], words[1:]
