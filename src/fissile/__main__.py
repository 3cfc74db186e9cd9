"""Where `fissile` and `python -m fissile` start."""

import sys


def main() -> int:
    try:
        from fissile.cli import main as program
    except KeyboardInterrupt:  # once it is imported, the program answers Ctrl-C itself
        print("interrupted", file=sys.stderr)
        return 130
    return program.main()


if __name__ == "__main__":
    raise SystemExit(main())
