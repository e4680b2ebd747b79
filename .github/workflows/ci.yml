name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The install check clones this checkout.
      - uses: actions/setup-python@v5
        with:
          # The last of these becomes `python3`.
          python-version: |
            3.13
            3.12
            3.11
      - run: .ci/run
