"""Reading `key=value` arguments: Hydra's grammar, except that text needs no second layer of quotes."""

from collections.abc import Collection
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from launcher.config.parse import closest, either, schema_keys, takes_text, unknown_key
from launcher.errors import UsageError


def parse_override(argument: str, *, sweeping: bool = False) -> Override:
    key, equals, value = argument.partition("=")
    if not equals and not key.startswith("~"):
        raise UsageError(f"{argument!r} is neither a verb nor key=value; see --help.")
    if equals and takes_text(key.lstrip("+")) and not _is_syntax(value, sweeping):
        texts = value.split(",") if sweeping else [value]
        argument = f"{key}={','.join(text if text == 'null' else quoted(text) for text in texts)}"
    try:
        override = OverridesParser.create().parse_override(argument)
    except Exception as error:  # the lexer's errors share no base with the parser's
        cause = str(error).splitlines()[0]
        raise UsageError(
            f"{argument} cannot be read ({cause}); put text that holds signs in inner quotes: "
            "\"key='a=b'\" or \"key=[{path: 'a=b'}]\"."
        ) from None
    if override.is_sweep_override() and not sweeping:
        raise UsageError(f"{argument} gives several values; add -m to sweep them, or write a list as [a,b].")
    return override


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def check_key(key: str, groups: Collection[str]) -> None:
    """Refuse a key that is neither in the schema, nor a section of it, nor a place inside a value."""
    dotted = key.replace("[", ".") + "."
    if any(dotted.startswith(f"{known}.") or known.startswith(dotted) for known in schema_keys()):
        return
    if guess := closest(key, groups) if "." not in key else None:
        raise UsageError(f"{key} is not a config key or group; did you mean {guess[0]}?")
    raise unknown_key(key)


def check_option(group: str, option: str, options: dict[str, list[str]]) -> None:
    """Refuse an option that `group` lacks, and point to the group that has it."""
    name = option.lower().removesuffix(".yaml").removesuffix(".yml")
    if "/" in name or name in map(str.lower, options[group]):
        return
    guesses = [f"{other}={name}" for other, names in options.items() if name in names]
    guesses = guesses or [f"{group}={guess}" for guess in closest(name, options[group])]
    cure = f"Did you mean {either(guesses)}?" if guesses else "Add your own with --config-dir."
    raise UsageError(f"{group} has no option {option!r}; it has {', '.join(options[group])}. {cure}")


def _is_syntax(value: str, sweeping: bool) -> bool:
    """Whether a value for a text key is written in Hydra's grammar on purpose."""
    if value == "null" or value.startswith(("'", '"')) or "${" in value:
        return True
    if (value[:1], value[-1:]) in (("[", "]"), ("{", "}")):
        return True
    if sweeping and value.endswith(")"):
        with suppress(HydraException):
            return OverridesParser.create().parse_override(f"key={value}").is_sweep_override()
    return False
