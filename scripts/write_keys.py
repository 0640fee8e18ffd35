"""Write docs/keys.md from the schema and the presets: python -m scripts.write_keys"""

from pathlib import Path

from launcher.config.reference import Group, groups

PAGE = Path(__file__).parent.parent / "docs/keys.md"

_INTRODUCTION = """\
<!-- `python -m scripts.write_keys` writes this page from launcher/config/, conf/, models/ and recipes/. -->
# Every key

Set a key with `KEY=VALUE`, and pick a preset with `GROUP=PRESET`. [Configuration](configuration.md) explains
how to write values and files, and [Coming from another trainer](coming-from.md) translates their words. The
command line shows the same as this page:

```
python -m launcher --help mesh                     # a group, with its presets
python -m launcher --help optim.lr                 # one key
python -m launcher --help gradient accumulation    # the keys whose meanings have these words
```

A name with `[]` is a key of each entry in a list. Where the default preset changes a key's default, its value
follows in brackets.

A key with nothing under "on a resume" may change when a run is resumed. The exceptions are the data and the
source of the model, which a resume [judges by their content](checkpoints.md#what-a-resume-guarantees).
`train.new_phase=true` begins [a new phase](pretraining.md#how-phases-work), in which the data may change
too."""


def page() -> str:
    contents = " · ".join(f"[{name}](#{name})" for name in groups())
    return "\n\n".join([_INTRODUCTION, contents, *map(_section, groups().values())]) + "\n"


def _section(group: Group) -> str:
    presets = [
        {
            "preset": f"`{group.name}={preset.name}`" + " (default)" * preset.is_default,
            "meaning": preset.comment,
            "sets": " ".join(f"`{key}={value}`" for key, value in preset.settings.items()),
        }
        for preset in group.presets
    ]
    keys = [
        {
            "key": f"`{key.name}`",
            "type": key.type,
            "default": f"`{key.default}`",
            "meaning": key.meaning,
            "on a resume": key.on_resume,
        }
        for key in group.keys
    ]
    return "\n\n".join([f"## {group.name}", group.summary, *map(_table, filter(None, (presets, keys)))])


def _table(rows: list[dict[str, str]]) -> str:
    """Without the columns that are empty."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns)]
    lines += [[row[name].replace("|", r"\|") for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
