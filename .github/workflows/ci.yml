name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # .ci/run installs SeaweedFS and actionlint with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The simulated GPUs need this build. With the default one, the GPU tests would skip.
      - name: Install the CPU build of torch
        run: |
          python -m venv .venv
          pipx run uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      - run: .ci/run -m ''
