"""muster puts this folder first on a job's PYTHONPATH. Any Python that the job starts may read this, however old."""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)
    if sys.version_info >= (3, 10) and os.environ.get("MUSTER_CODE"):
        before = set(sys.modules)
        package = sys.modules["_muster_frozen"] = type(sys)("_muster_frozen")
        package.__path__ = [os.path.dirname(here), os.path.normpath(here + "/../../../forkserver")]
        try:
            __import__("_muster_frozen", fromlist=["start", "hooks"])
            package.start.install(os.environ["MUSTER_CODE"], package.hooks.after_import)
        finally:
            for name in set(sys.modules) - before:
                del sys.modules[name]


_start()
# The user's own takes our place. If there is none, `site` hears just what it would have heard without us.
_ours = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
