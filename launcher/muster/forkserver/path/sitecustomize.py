"""Reaches each Python that a `--no-python` rank starts, by way of PYTHONPATH. That may be a very old one."""

import os
import sys

this = sys.modules.pop(__name__)
folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != folder]
sys.path_importer_cache.pop(folder, None)

if sys.version_info >= (3, 10):  # noqa: UP036
    with open(os.path.join(os.path.dirname(folder), "enter.py")) as file:
        exec(file.read(), {"__file__": file.name})

__import__("sitecustomize")  # the user's own. If there is none, `site` takes the error to mean just that
