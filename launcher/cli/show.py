"""The flags that print and run nothing: --help, --help NAME, --cfg, --info and --hydra-help."""

import argparse
import contextlib
import io
import re
import shutil
import textwrap
from dataclasses import asdict, fields
from functools import partial
from typing import Any

import yaml

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import Unfinished, UsageError
from launcher.common.messages import reader_may_quit, say
from launcher.common.redaction import redact
from launcher.config.hydra import compat
from launcher.config.hydra.compose import compose_config, draft_config
from launcher.config.hydra.interpolation import usage_errors
from launcher.config.hydra.layers import Composer
from launcher.config.hydra.overrides import parse_override
from launcher.config.parse import closest, unknown_key
from launcher.config.reference import Group, Key, all_keys, groups
from launcher.config.schema import Config
from launcher.storage.secrets import map_texts, without_passwords

_MAX_COLUMNS = 110
_HELP = """\
Train a language model on any device mesh, with the same result on each.

Subcommands (python -m launcher SUBCOMMAND --help explains one):
{commands}

With no subcommand, it trains:
  python -m launcher recipe=sft data.path=chats.jsonl    on this machine; run.nproc=N starts N ranks
  torchrun --nproc-per-node 8 -m launcher mesh=hsdp      on torchrun's ranks
  python -m launcher my.yaml optim.lr=1e-4               with the keys of a file
  python -m launcher resume=runs/first                   from a run's latest checkpoint, or a named one
  python -m launcher -m optim.lr=1e-3,3e-4               a sweep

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
        shown = _select_package(_job_config(composer, flags.overrides), flags.package)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
        flags.package = None
    if flags.cfg != "job":
        _ask_hydra(composer, flags)


def _help(options: dict[str, list[str]]) -> str:
    commands = [
        f"  {name:<10}{command.summary}\n{'':<14}python -m launcher {name} {command.example}"
        for name, command in SUBCOMMANDS.items()
    ]
    listed = [
        f"  {group:<15}{_GROUPS.get(group, 'your own')}\n{'':<19}{' '.join(options[group])}"
        for group in {**_GROUPS, **options}
    ]
    sections = [field.name for field in fields(Config) if field.name not in options]
    return _HELP.format(commands="\n".join(commands), groups="\n".join(listed), sections=" ".join(sections))


def _job_config(composer: Composer, overrides: list[str]) -> dict[str, Any]:
    try:
        return _without_secrets(asdict(compose_config(composer, overrides)))
    except Unfinished as unfinished:
        say(f"# Unfinished: {unfinished}")
        return _without_secrets(draft_config(composer, overrides, unfinished.key))


def _without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Hide passwords, and show values from the environment as `${oc.env:NAME}`, which still loads."""
    return without_passwords(map_texts(partial(redact, form="${{oc.env:{}}}"), config))


def _select_package(config: Any, package: str | None) -> Any:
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
    with usage_errors(), contextlib.redirect_stdout(io.StringIO()) as output:
        if flags.hydra_help:
            hydra.hydra_help(primary, compat.flags_parser(), argparse.Namespace(overrides=[]))
        elif flags.info:
            hydra.show_info(flags.info, primary, choices)
        else:
            hydra.show_cfg(primary, choices, "hydra", flags.package, flags.resolve)
    print(redact(output.getvalue()), end="")


def help_on(words: list[str], options: dict[str, list[str]]) -> str:
    """Return the reference of the named groups and keys, or else of the keys that mention these words.

    `options` are those of each group, the user's own included.
    """
    named = [_by_name(word, options) for word in words]
    if all(named):
        return "\n\n".join(named)
    phrase = " ".join(words)
    found = _search(phrase)
    if found:
        return "\n\n".join(map(_describe_key, found))
    if "." in phrase and len(words) == 1:
        raise unknown_key(phrase)
    guess = closest(phrase, [*groups(), *all_keys()])
    if guess:
        raise UsageError(f"No group or key is called {phrase!r}; did you mean {guess[0]}?")
    raise UsageError(f"No key has {phrase!r} in its name or its meaning; `--help` lists the groups.")


def _by_name(name: str, options: dict[str, list[str]]) -> str:
    """Return the reference of a group or a key, which is empty if the name is unknown."""
    parts = [
        _describe_key(key) for key in all_keys().values() if name in (key.name, key.name.partition("[]")[0])
    ]
    if name in groups():
        parts = _describe_group(groups()[name])
    own = _user_options(name, options)
    if own:
        parts.append(_wrapped(f"Your own options for {name}: {' '.join(own)}"))
    if name in SUBCOMMANDS:
        parts.append(f"For the command, see `python -m launcher {name} --help`.")
    return "\n\n".join(parts)


def _user_options(name: str, options: dict[str, list[str]]) -> list[str]:
    ours = []
    if name in groups():
        ours = [preset.name for preset in groups()[name].presets]
    return [option for option in options.get(name, []) if option not in ours]


def _search(phrase: str) -> list[Key]:
    """Return the keys whose name or meaning has the phrase at the start of a word."""
    wanted = re.compile(rf"(?<![a-z0-9]){re.escape(_normalised(phrase))}")
    return [key for key in all_keys().values() if wanted.search(_normalised(f"{key.name} {key.meaning}"))]


def _normalised(text: str) -> str:
    return re.sub("[-_]", " ", text.lower())


def _describe_group(group: Group) -> list[str]:
    presets = []
    for preset in group.presets:
        mark = " (the default)" if preset.is_default else ""
        presets.append(f"{group.name}={preset.name}{mark}")
        settings = " ".join(f"{key}={value}" for key, value in preset.settings.items())
        presets += [_wrapped(line, indent=4) for line in (preset.comment, settings) if line]
    parts = [_wrapped(group.summary), "\n".join(presets), *map(_describe_key, group.keys)]
    return [part for part in parts if part]


def _describe_key(key: Key) -> str:
    lines = [key.meaning, f"Type: {key.type}", f"Default: {key.default}"]
    if key.on_resume:
        lines.append(f"On a resume: {key.on_resume}")
    return "\n".join([key.name, *(_wrapped(line, indent=4) for line in lines)])


def _wrapped(text: str, indent: int = 0) -> str:
    width, margin = min(shutil.get_terminal_size((_MAX_COLUMNS, 0)).columns, _MAX_COLUMNS), " " * indent
    wrapper = textwrap.TextWrapper(width, margin, margin, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)
