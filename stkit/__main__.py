"""`python -m stkit`."""

import sys

from stkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
