"""Hiding what torchao logs as it is imported. transformers and peft import it wherever it is installed."""

import logging
import re

# By logger. fp8 training uses neither torchao's compiled extensions nor these enums.
_HARMLESS = {
    "torchao": re.compile(r"Failed to load .*\.so: |Skipping import of cpp extensions"),
    "torch.utils._pytree": re.compile(
        r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass"
    ),
}


def silence_torchao() -> None:
    for name in _HARMLESS:
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return not _HARMLESS[record.name].match(record.getMessage())
