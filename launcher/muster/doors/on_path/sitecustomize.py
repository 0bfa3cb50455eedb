"""Installs the hook of `muster exec`, and then runs the sitecustomize that this one hides.

Every Python beneath the command imports this, however old it is, and whether or not it has muster.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_entries = list(sys.path)
sys.path[:] = [entry for entry in _entries if os.path.abspath(entry) != _folder]

if sys.version_info >= (3, 10):  # noqa: UP036
    from importlib.machinery import SourceFileLoader

    _hook = type(sys)("_muster_hook")
    _hook.__file__ = os.path.join(os.path.dirname(_folder), "hook.py")
    SourceFileLoader(_hook.__name__, _hook.__file__).exec_module(_hook)
    if "" in _hook.without_hook(os.environ.get("PYTHONPATH", "")) and os.getcwd() not in sys.path:
        sys.path.insert(_entries.index(_folder), os.getcwd())
    _hook.install()

_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
