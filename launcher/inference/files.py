"""The JSON files of an export and of its source."""

import json
from pathlib import Path
from typing import Any

from launcher.common.errors import UsageError


def read_json(path: Path | None) -> dict[str, Any]:
    """Empty if there is no such file."""
    if path is None or not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} holds no JSON object ({error}); repair or remove it.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
