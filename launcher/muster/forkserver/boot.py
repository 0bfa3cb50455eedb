"""The entry point of the fork server, and of a rank that is exec'ed.

python -S -u boot.py server FD AGENT_PID COMMAND...    the command is there for `ps` and `nvidia-smi` to show
python -u boot.py rank SETTINGS COMMAND...
"""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(sys.executable + " is older than Python 3.10, which muster needs.")

if not getattr(sys.flags, "safe_path", False):
    del sys.path[0]
modules_at_start = set(sys.modules)
sys.modules["__main__"] = type(sys)("__main__")  # the script's

# Our modules go by a name that no package of the user's has.
package = sys.modules["_muster"] = type(sys)("_muster")
package.__path__ = [__file__.rpartition("/")[0]]


def use_pack() -> None:
    """The agent offers one where the libraries are on a network file system."""
    if settings := sys.modules["posix"].environ.get(b"MUSTER_PACK"):
        __import__("_muster.packed_imports").packed_imports.attach(settings.decode())


if sys.argv[1] == "rank":
    use_pack()
    rank = __import__("_muster.rank").rank.after_exec(sys.argv[2], sys.argv[3:], modules_at_start)
else:
    startup = __import__("_muster.startup").startup.Startup()
    use_pack()  # no sooner, or what it imports would count among the modules that every rank starts with
    link, agent = map(int, sys.argv[2:4])
    del sys.argv[:4]  # what is left is the ranks' command, which an import may look at
    # The server never returns from this; each forked rank does.
    rank = __import__("_muster.server").server.serve(link, agent, startup)
rank.run()
