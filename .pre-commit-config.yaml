# The hooks run the ruff in .venv (Scripts on Windows), so they use the version in requirements.lock.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: sh -c 'PATH=".venv/bin:.venv/Scripts:$PATH" ruff check --fix --force-exclude "$@"' --
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: sh -c 'PATH=".venv/bin:.venv/Scripts:$PATH" ruff format --force-exclude "$@"' --
        language: system
        types_or: [python, pyi]
        require_serial: true
