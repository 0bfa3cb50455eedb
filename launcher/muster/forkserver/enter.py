"""Installs the adapters in a Python that muster has not started itself. It is run as text, with its `__file__`."""

import sys

if "_muster" not in sys.modules:  # else this is a fork server
    before = set(sys.modules)
    package = sys.modules["_muster"] = type(sys)("_muster")
    package.__path__ = [__file__.rpartition("/")[0]]
    adapters = __import__("_muster.adapters").adapters
    for name in sys.modules.keys() - before:
        del sys.modules[name]
    adapters.install()
