"""`python -m fastweight`."""

import sys

from fastweight.cli import main

if __name__ == "__main__":
    sys.exit(main())
