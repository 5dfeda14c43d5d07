"""Runs as each Python of a tox environment starts. Collections are 40% of a short child's time."""

import atexit
import gc
import sys


@atexit.register
def _skip_the_last_collections():
    if "triton" not in sys.modules:  # which would report its objects as leaks
        gc.freeze()


gc.set_threshold(100_000)
