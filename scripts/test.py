"""Sets up what the tests need, and runs them. Arguments go to pytest."""

import sys

from environment import PROGRAMS, ROOT, call, install

if __name__ == "__main__":
    install("--all-extras", "--group", "dev")
    pytest = (PROGRAMS / "python", "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8")
    sys.exit(call(*pytest, "--dist", "worksteal", *sys.argv[1:], folder=ROOT))
