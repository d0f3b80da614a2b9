"""`python -m jaxops`: what is installed, what each op runs on, and whether it works."""

import sys

from jaxops._src.diagnostics import report

if __name__ == "__main__":
    sys.exit(0 if report() else 1)
