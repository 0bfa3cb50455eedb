"""Python's frames as text, as in `train.py:41 in step`."""

import os
import re

from muster import forkserver

OURS = os.path.dirname(forkserver.__file__)


def frames_in(text: str) -> list[str]:
    """Those of a traceback or of faulthandler's dump, in its order, without muster's own."""
    found = re.findall(r'File "(.*)", line ([^\s,]+),? in (.*)', text)
    return [f"{path}:{line} in {name}" for path, line, name in found if not path.startswith((OURS, "<frozen run"))]
