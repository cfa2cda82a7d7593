"""`python -m nemo_fim` is the `nemo-fim` command."""

from nemo_fim.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
