"""Starts a function of muster's own in another process, here or on another host."""

import os

import muster


def python_calling(python: str, module: str, function: str = "main") -> list[str]:
    """A command; the arguments that are added to it become the function's."""
    # The working folder is kept off sys.path, where a file of the user's could stand in for one that we
    # import. Our own folder comes last, for a container that has it mounted but not installed.
    program = (
        "import gc, sys; gc.set_threshold(50_000); "  # as the command line does, to spare the imports
        "sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
        "import muster; hasattr(muster, '_use_pack') and muster._use_pack(); "  # that host may have an older muster
        f"from {module} import {function}; sys.exit({function}(*sys.argv[1:]))"
    )
    return [python, "-c", program, os.path.dirname(muster.__path__[0])]
