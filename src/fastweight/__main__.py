"""`python -m fastweight`."""

import sys

from fastweight.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
