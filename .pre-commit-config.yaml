# The quick checks of .ci/run. They use the tools in .venv, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, markdown]
      - id: import-order
        name: the order of the packages
        entry: .venv/bin/lint-imports
        language: system
        files: ^lipmargin/
        pass_filenames: false
