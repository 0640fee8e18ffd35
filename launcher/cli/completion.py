"""Tab completion: the script that a shell is given, and the answers to its questions.

The flag and the protocol are Hydra's. Its answers know only the keys that YAML files set, and no verbs.
"""

import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import UsageError
from launcher.config.hydra.layers import Composer
from launcher.config.hydra.overrides import YAML_SUFFIXES
from launcher.config.parse import literal_values, schema_keys

_FLAGS = ("--cfg", "--config-dir", "--help", "--hydra-help", "--info", "--multirun", "--version")
_BASH = r"""_meshlaunch() {
    local line=${COMP_LINE:0:$COMP_POINT} IFS=$'\n'
    local word=${line##* }
    COMPREPLY=($(COMP_LINE=$line meshlaunch -sc query=bash 2>/dev/null))
    # Bash replaces only what follows the equals sign.
    [[ $COMP_WORDBREAKS == *=* && $word == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[*]} == *[=.] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _meshlaunch meshlaunch"""
_FISH = "complete -c meshlaunch -a '(env COMP_LINE=(commandline -cp) meshlaunch -sc query=fish)'"
_SCRIPTS = {
    "install=bash": _BASH,
    "install=fish": _FISH,
    "uninstall=bash": "complete -r meshlaunch; unset -f _meshlaunch",
    "uninstall=fish": "complete -e -c meshlaunch",
}


def answer(request: str) -> str:
    """To `-sc REQUEST`."""
    if request.startswith("query="):
        return "\n".join(complete(os.environ.get("COMP_LINE", "")))
    if script := _SCRIPTS.get(request.replace("=zsh", "=bash")):  # zsh reads it with bashcompinit
        return script
    raise UsageError(
        '-sc takes install= or uninstall=, with bash, zsh or fish: eval "$(meshlaunch -sc install=bash)"'
    )


def complete(line: str) -> list[str]:
    """What the last word of a command line may become. With none, the shell offers files."""
    *before, word = line.split(" ")
    earlier = [text for text in before if text][1:]
    return sorted({found for found in _candidates(earlier, word) if found.startswith(word)})


def _candidates(earlier: list[str], word: str) -> Iterable[str]:
    if not earlier:
        yield from SUBCOMMANDS
    elif earlier[-1] in ("--config-dir", "-cd"):
        return
    elif earlier[-1] in ("--cfg", "-c"):
        yield from ("job", "hydra", "all")
        return
    elif earlier[-1] in ("--help", "-h") and earlier[0] not in SUBCOMMANDS:
        yield from (found.rstrip("=.") for found in _overrides(word, Composer().options))
        return

    verb = SUBCOMMANDS.get(next(iter(earlier), ""))
    if word.startswith("-"):
        yield from verb.flags() if verb else _FLAGS
    elif verb is None or (verb.overrides and len(earlier) > len(verb.positionals)):
        flags = dict(pairwise(earlier))
        options = Composer(flags.get("--config-dir") or flags.get("-cd")).options
        bare = word.lstrip("+~")
        signs = word.removesuffix(bare)
        yield from (signs + found for found in _overrides(bare, options))
        yield from (file.name for file in Path.cwd().iterdir() if file.suffix in YAML_SUFFIXES)


def _overrides(word: str, options: dict[str, list[str]]) -> Iterable[str]:
    key, equals, _ = word.partition("=")
    if equals:
        yield from (f"{key}={value}" for value in options.get(key) or literal_values(key))
        return
    yield from (f"{group}=" for group in options)
    for known in schema_keys():
        section, dot, _ = known.partition(".")
        if "." in word or not dot:
            yield f"{known}="
        else:
            yield f"{section}."
