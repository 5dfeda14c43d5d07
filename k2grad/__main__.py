"""`python -m k2grad`."""

import sys

from k2grad.cli import main

if __name__ == "__main__":
    sys.exit(main())
