"""Where muster keeps things between jobs."""

import os


def cache_home() -> str:
    """For what can be made again: builds, and what warm start has learnt."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "muster")


def state_home() -> str:
    """For the records of jobs."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "muster")
