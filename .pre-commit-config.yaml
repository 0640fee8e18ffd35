# The quick checks of .ci/run. They use .venv, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^launcher/.*\.py$
        pass_filenames: false
      - id: keys
        name: write docs/keys.md
        entry: .venv/bin/python -m scripts.write_keys
        language: system
        files: ^(launcher/config/|conf/|models/|recipes/|scripts/write_keys\.py|docs/keys\.md)
        pass_filenames: false
