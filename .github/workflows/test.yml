name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian has SwiftShader, and the lavapipe whose loop limit the plans must respect.
    container: debian:12
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git bzip2 zstd
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: |
            .venv-*
            ~/.cache/huggingface
          key: all-${{ hashFiles('pyproject.toml', 'tools/constraints.txt', 'tools/environments.sh', 'tools/test', 'tools/vendors') }}
      - run: tools/test

  oldest-python:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.10" # as requires-python in pyproject.toml
      - uses: actions/cache@v4
        with:
          path: .venv-test
          key: quick-${{ steps.python.outputs.python-version }}-${{ hashFiles('pyproject.toml', 'tools/constraints.txt', 'tools/environments.sh', 'tools/test') }}
      - run: tools/test --quick
