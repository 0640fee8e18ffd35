"""Tab completion: the script that a shell installs, and the completions that it asks for.

The flag and the protocol are Hydra's. Hydra's own completions know only the keys that YAML files set, and no
subcommands.
"""

import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from launcher.cli.subcommands import SUBCOMMANDS
from launcher.common.errors import UsageError
from launcher.config.hydra.layers import composer_for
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
    """Return the output of `-sc REQUEST`: a shell script, or the completions of `$COMP_LINE`."""
    if request.startswith("query="):
        return "\n".join(complete(os.environ.get("COMP_LINE", "")))
    script = _SCRIPTS.get(request.replace("=zsh", "=bash"))  # zsh reads it with bashcompinit
    if script:
        return script
    raise UsageError(
        '-sc takes install= or uninstall=, with bash, zsh or fish: eval "$(meshlaunch -sc install=bash)"'
    )


def complete(line: str) -> list[str]:
    """Return the completions of a command line's last word. If there are none, the shell offers files."""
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
        yield from (found.rstrip("=.") for found in _overrides(word, composer_for().options))
        return

    subcommand = SUBCOMMANDS.get(earlier[0]) if earlier else None
    if word.startswith("-"):
        yield from subcommand.flags() if subcommand else _FLAGS
    elif subcommand is None or (subcommand.overrides and len(earlier) > len(subcommand.positionals)):
        flags = dict(pairwise(earlier))
        options = composer_for(flags.get("--config-dir") or flags.get("-cd")).options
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
