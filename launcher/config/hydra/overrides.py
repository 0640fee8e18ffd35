"""Parsing, checking and applying command-line overrides.

The grammar is Hydra's, except that text needs no second layer of quotes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from launcher.common.errors import UsageError
from launcher.common.messages import either
from launcher.config.hydra import compat
from launcher.config.hydra.interpolation import escaped, usage_errors
from launcher.config.hydra.limits import MAX_DEPTH
from launcher.config.parse import closest, default_of, expanded, flatten, schema_keys, takes_text, unknown_key
from launcher.config.train import EXCLUSIVE_KEYS
from launcher.storage.remote import is_url

YAML_SUFFIXES = (".yaml", ".yml")


def split_file(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Return the YAML file among the arguments, if there is one, and the other arguments."""
    if isinstance(arguments, str | Path):
        raise UsageError(f"Give the overrides as a list, such as [{str(arguments)!r}], or as a dictionary.")
    files = [text for text in arguments if _names_a_file(text)]
    if not files:
        return None, list(arguments)
    if len(files) > 1:
        raise UsageError(f"Give one YAML file; {files[1]} can list another beside it under `defaults:`.")
    file = Path(expanded(files[0]))
    if not file.is_file():
        raise UsageError(f"{file} is not a file; give its path, or choose one of ours with recipe=NAME.")
    return file, [text for text in arguments if text not in files]


def _names_a_file(argument: str) -> bool:
    return argument.lower().endswith(YAML_SUFFIXES) and ("=" not in argument or Path(argument).is_file())


def names_a_run(argument: str) -> bool:
    """Return True if an argument is a path or a URL, and not an override or a YAML file."""
    if (
        is_url(argument) or Path(expanded(argument)).is_dir()
    ):  # the folder of a sweep's job may have = in its name
        return True
    return (
        "=" not in argument and not argument.startswith("~") and not argument.lower().endswith(YAML_SUFFIXES)
    )


def parse_override(argument: str | Override, *, sweeping: bool = False) -> Override:
    if isinstance(argument, Override):
        return argument
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise UsageError(f"{argument!r} is not a subcommand, a YAML file or key=value; see --help.")
    if key == "logger" and value.startswith("["):  # as a group, the last of the options would win
        argument = f"logger.name={value}"
    if equals and takes_text(key.lstrip("+")) and not _is_syntax(value, sweeping):
        texts = value.split(",") if sweeping else [value]
        argument = f"{key}={','.join(map(_quoted, texts))}"
    try:
        override = OverridesParser.create().parse_override(argument)
    except RecursionError:
        raise UsageError(f"{key} nests more than {MAX_DEPTH} deep, which is the limit. Flatten it.") from None
    except Exception as error:  # the lexer's errors share no base with the parser's
        if "${" in value and not value.startswith(("[", "{", "'", '"')):  # Hydra's grammar cannot nest them
            return parse_override(f"{key}={_quoted(value)}")
        if key.lstrip("+") == "data.special_tokens" and not set(value) & set("'\""):  # such as [<|plan|>]
            tokens = value.removeprefix("[").removesuffix("]").split(",")
            return parse_override(f"{key}=[{','.join(_quoted(token.strip()) for token in tokens)}]")
        cause = str(error).splitlines()[0]
        raise UsageError(
            f"{argument} cannot be read ({cause}); put text that holds signs in inner quotes: "
            "\"key='a=b'\" or \"key=[{path: 'a=b'}]\"."
        ) from None
    if override.is_sweep_override() and not sweeping:
        raise UsageError(f"{argument} gives several values; add -m to sweep them, or write a list as [a,b].")
    return override


def from_mapping(settings: Mapping[Any, Any]) -> list[Override]:
    """Return an override for each key of a nested or dotted mapping.

    A DictConfig resolves its own interpolations. Apart from that, each value is taken literally.
    """

    def walk(section: Mapping[Any, Any], prefix: str) -> Iterator[Override]:
        for name, value in section.items():
            key = f"{prefix}{name}"
            if isinstance(value, Mapping) and any(known.startswith(f"{key}.") for known in schema_keys()):
                yield from walk(value, f"{key}.")
            else:
                yield compat.new_override(key, escaped(value))

    with usage_errors():
        return list(walk(settings, ""))


def override_dirname(overrides: Sequence[Override], style: DictConfig) -> str:
    """Return `hydra.job.override_dirname`. Hydra's own would lack the values, which it never sees."""
    lines = []
    for override in overrides:
        key, line = override.key_or_group, str(override.input_line)
        if override.is_hydra_override() or override.is_sweep_override() or "override_dirname" in line:
            continue
        if isinstance(override.value(), str):
            line = f"{key}={override.value()}"  # without the quotes that we may have added
        if key not in ("run.dir", *style.exclude_keys):
            lines.append(line.replace("=", style.kv_sep))
    return style.item_sep.join(sorted(lines))


def _quoted(text: str) -> str:
    if text == "null":
        return text
    return QuotedString(text, Quote.single).with_quotes()


def check_key(key: str, groups: Collection[str]) -> None:
    """Refuse a key that is neither in the schema, nor a section of it, nor a place inside a value."""
    dotted = key.replace("[", ".") + "."
    if any(dotted.startswith(f"{known}.") or known.startswith(dotted) for known in schema_keys()):
        return
    guess = closest(key, groups)
    if guess and "." not in key:
        raise UsageError(f"{key} is not a config key or group; did you mean {guess[0]}?")
    raise unknown_key(key)


def check_option(group: str, option: str, options: dict[str, list[str]]) -> None:
    """Refuse an option that `group` lacks, and point to the group that has it."""
    name = option.lower().removesuffix(".yaml").removesuffix(".yml")
    if "/" in name or name in map(str.lower, options[group]):
        return
    guesses = [f"{other}={name}" for other, names in options.items() if name in names]
    guesses = guesses or [f"{group}={guess}" for guess in closest(name, options[group])]
    fix = "Add your own with --config-dir."
    if guesses:
        fix = f"Did you mean {either(guesses)}?"
    raise UsageError(f"{group} has no option {option!r}; it has {', '.join(options[group])}. {fix}")


def _is_syntax(value: str, sweeping: bool) -> bool:
    """Return True if the value of a text key is written in Hydra's grammar on purpose."""
    if value == "null" or value.startswith(("'", '"')) or "${" in value:
        return True
    if (value[:1], value[-1:]) in (("[", "]"), ("{", "}")):
        return True
    if sweeping and value.endswith(")"):
        with suppress(HydraException):
            return OverridesParser.create().parse_override(f"key={value}").is_sweep_override()
    return False


def apply_values(overrides: Sequence[Override], tree: DictConfig) -> None:
    """Apply `key=value` and `~key` overrides to the tree, and reset the keys that they exclude."""
    given: dict[str, Any] = {}
    for override in overrides:
        key = override.key_or_group
        if override.is_delete():
            _delete(key, tree)
        else:
            # A key's value is replaced whole, so that a new mapping keeps nothing of the old one.
            OmegaConf.update(tree, key, override.value(), merge=key not in schema_keys())
            given |= flatten({key: override.value()})
    for section, names in EXCLUSIVE_KEYS:
        keys = [f"{section}.{name}" for name in names]
        chosen = [key for key in keys if given.get(key) is not None]
        if len(chosen) > 1:
            raise UsageError(f"{chosen[0]} and {chosen[1]} say the same thing in two ways; leave one out.")
        if chosen:
            for key in set(keys) - set(chosen):
                OmegaConf.update(tree, key, default_of(key))


def _delete(key: str, tree: DictConfig) -> None:
    """Reset a key of the schema to its default, or remove an entry from a mapping."""
    section, _, name = key.rpartition(".")
    holder = OmegaConf.select(tree, section)
    if key in schema_keys() or holder is tree:
        OmegaConf.update(tree, key, default_of(key), merge=False)
    elif isinstance(holder, DictConfig) and name in holder.keys():  # noqa: SIM118  # `in` overlooks a ???
        del holder[name]
