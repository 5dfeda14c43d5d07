"""Tells a forked child, in which the threads of its parent's libraries are gone."""

import os

_first_pid = os.getpid()


def is_forked() -> bool:
    """Since k2grad was imported."""
    return os.getpid() != _first_pid
