"""The flags that print and run nothing: --help, --cfg, --info and --hydra-help."""

import argparse
import contextlib
import io
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import yaml

from launcher.cli.key_help import help_on
from launcher.cli.verbs import VERBS
from launcher.common.errors import Unfinished, UsageError
from launcher.common.messages import reader_may_quit, say
from launcher.common.redaction import redact
from launcher.config.hydra import compat
from launcher.config.hydra.compose import Composer
from launcher.config.hydra.interpolation import explained
from launcher.config.hydra.overrides import parse_override
from launcher.config.schema import Config
from launcher.storage.secrets import map_texts, without_passwords

_HELP = """\
Train a language model on any device mesh, with the same result on each.

  python -m launcher [overrides]                        train; run.nproc=N starts N ranks
  torchrun --nproc-per-node 8 -m launcher [overrides]   the same, on torchrun's ranks
  python -m launcher my.yaml [overrides]                the same, with the keys of a file
  python -m launcher resume=DIR [overrides]             go on from a run, or one checkpoint in it
  python -m launcher -m optim.lr=1e-3,3e-4 [overrides]  sweep

Verbs (python -m launcher VERB --help):
{verbs}

An override is GROUP=OPTION or KEY=VALUE, such as mesh=hsdp_cp or optim.lr=3e-4. The groups:
{groups}

The other keys, and the groups that have no options:
  {sections}

Flags:
  --help NAME        explain a group or a key, or search their meanings: --help mesh, --help ZeRO
  --cfg job          show every key with its value, and run nothing
  --config-dir DIR   add options and recipes of your own, from DIR/GROUP/OPTION.yaml
  -m                 sweep over the values that commas separate
  -sc install=bash   print the script for tab completion: eval "$(meshlaunch -sc install=bash)"
  --version          print the version
  --hydra-help       Hydra's other flags

Exit status: 0 done, 1 failed, 2 bad config or input, 75 saved and stopped by a signal or the time limit."""

_GROUPS = {
    "recipe": "a whole run; the command line wins over it",
    "model": "what is trained",
    "data": "what it is trained on",
    "objective": "the loss that a step minimises",
    "optim": "the optimizer",
    "schedule": "the learning rate over time",
    "mesh": "how the work is split among the ranks",
    "precision": "the dtype of compute",
    "offload": "what waits in host memory",
    "recompute": "activation checkpointing",
    "checkpointing": "how the run is saved",
    "logger": "where metrics go besides metrics.jsonl",
}


@reader_may_quit()
def show(composer: Composer, flags: argparse.Namespace) -> None:
    if flags.help:
        words = [word for word in flags.overrides if "=" not in word and not word.startswith("~")]
        if words:
            print(help_on(words, composer.options))
        else:
            print(_help(composer.options))
        return
    if flags.cfg in ("job", "all"):
        shown = _part(_job(composer, flags.overrides), flags.package)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
        flags.package = None
    if flags.cfg != "job":
        _ask_hydra(composer, flags)


def _help(options: dict[str, list[str]]) -> str:
    verbs = [f"  {verb.usage(name):<38}{verb.summary}" for name, verb in VERBS.items()]
    groups = [
        f"  {group:<15}{_GROUPS.get(group, 'your own')}\n{'':<19}{' '.join(options[group])}"
        for group in {**_GROUPS, **options}
    ]
    sections = [field.name for field in fields(Config) if field.name not in options]
    return _HELP.format(verbs="\n".join(verbs), groups="\n".join(groups), sections=" ".join(sections))


def _job(composer: Composer, overrides: list[str]) -> dict[str, Any]:
    try:
        return _without_secrets(asdict(composer.load(overrides)))
    except Unfinished as unfinished:
        say(f"# Unfinished: {unfinished}")
        return _without_secrets(composer.draft(overrides, unfinished.key))


def _without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Hide passwords, and show values from the environment as `${oc.env:NAME}`, which still loads."""
    return without_passwords(map_texts(partial(redact, form="${{oc.env:{}}}"), config))


def _part(config: Any, package: str | None) -> Any:
    if package in (None, "_global_"):
        return config
    for name in str(package).split("."):
        if not isinstance(config, dict) or name not in config:
            raise UsageError(f"--package {package} is not a part of the config.")
        config = config[name]
    return config


def _ask_hydra(composer: Composer, flags: argparse.Namespace) -> None:
    hydra, primary = compat.application(composer.loader), composer.primary()
    choices = composer.choices([parse_override(text) for text in flags.overrides])
    with explained(), contextlib.redirect_stdout(io.StringIO()) as output:
        if flags.hydra_help:
            hydra.hydra_help(primary, compat.flags_parser(), argparse.Namespace(overrides=[]))
        elif flags.info:
            hydra.show_info(flags.info, primary, choices)
        else:
            hydra.show_cfg(primary, choices, "hydra", flags.package, flags.resolve)
    print(redact(output.getvalue()), end="")
