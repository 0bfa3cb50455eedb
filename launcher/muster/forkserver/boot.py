"""Run as `python -u boot.py FD AGENT_PID COMMAND...`. The command is there for `ps` and `nvidia-smi` to show."""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(sys.executable + " is older than Python 3.10, which muster needs.")

if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]
modules_at_start = set(sys.modules)

# Our modules go by a name that no package of the user's has.
package = sys.modules["_muster"] = type(sys)("_muster")
package.__path__ = [__file__.rpartition("/")[0]]

# The server never returns from this; each rank does.
rank = __import__("_muster.server").server.serve(int(sys.argv[1]), int(sys.argv[2]), modules_at_start)
rank.run()
