"""`python -m fissile`."""

from fissile.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
