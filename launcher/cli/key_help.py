"""`--help NAME`: the reference of a group or a key, or of the keys whose meanings have those words."""

import re
import shutil
import textwrap

from launcher.cli.verbs import VERBS
from launcher.common.errors import UsageError
from launcher.config.parse import closest, unknown_key
from launcher.config.reference import Group, Key, all_keys, groups

_WIDEST = 110  # columns


def help_on(words: list[str], options: dict[str, list[str]]) -> str:
    """`options` are those of each group, the user's own included."""
    named = [_by_name(word, options) for word in words]
    if all(named):
        return "\n\n".join(named)
    phrase = " ".join(words)
    if found := _search(phrase):
        return "\n\n".join(map(_key, found))
    if "." in phrase and len(words) == 1:
        raise unknown_key(phrase)
    if guess := closest(phrase, [*groups(), *all_keys()]):
        raise UsageError(f"No group or key is called {phrase!r}; did you mean {guess[0]}?")
    raise UsageError(f"No key has {phrase!r} in its name or its meaning; `--help` lists the groups.")


def _by_name(name: str, options: dict[str, list[str]]) -> str:
    """Empty for a name that is unknown."""
    parts = [_key(key) for key in all_keys().values() if name in (key.name, key.name.partition("[]")[0])]
    if name in groups():
        parts = _group(groups()[name])
    if own := _own_options(name, options):
        parts.append(_wrapped(f"Your own options for {name}: {' '.join(own)}"))
    if name in VERBS:
        parts.append(f"For the command, see `python -m launcher {name} --help`.")
    return "\n\n".join(parts)


def _own_options(name: str, options: dict[str, list[str]]) -> list[str]:
    ours = []
    if name in groups():
        ours = [preset.name for preset in groups()[name].presets]
    return [option for option in options.get(name, []) if option not in ours]


def _search(phrase: str) -> list[Key]:
    """A match begins a word. A hyphen or an underscore counts as a space."""
    wanted = re.compile(rf"(?<![a-z0-9]){re.escape(_plain(phrase))}")
    return [key for key in all_keys().values() if wanted.search(_plain(f"{key.name} {key.meaning}"))]


def _plain(text: str) -> str:
    return re.sub("[-_]", " ", text.lower())


def _group(group: Group) -> list[str]:
    presets = []
    for preset in group.presets:
        presets.append(f"{group.name}={preset.name}" + " (the default)" * preset.is_default)
        settings = " ".join(f"{key}={value}" for key, value in preset.settings.items())
        presets += [_wrapped(line, indent=4) for line in (preset.comment, settings) if line]
    parts = [_wrapped(group.summary), "\n".join(presets), *map(_key, group.keys)]
    return [part for part in parts if part]


def _key(key: Key) -> str:
    lines = [key.meaning, f"Type: {key.type}", f"Default: {key.default}"]
    if key.on_resume:
        lines.append(f"On a resume: {key.on_resume}")
    return "\n".join([key.name, *(_wrapped(line, indent=4) for line in lines)])


def _wrapped(text: str, indent: int = 0) -> str:
    width, margin = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), " " * indent
    wrapper = textwrap.TextWrapper(width, margin, margin, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(text)
