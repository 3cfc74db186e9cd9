"""Sets up what examples/classify.py needs, and runs it. Arguments go to the example."""

import sys

from environment import PROGRAMS, ROOT, call, install

if __name__ == "__main__":
    install("--extra", "hub", "--group", "examples")
    sys.exit(call(PROGRAMS / "python", ROOT / "examples" / "classify.py", *sys.argv[1:]))
