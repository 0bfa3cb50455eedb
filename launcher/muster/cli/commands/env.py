"""`muster env`: the build environment, printed or around a command."""

import json
import os
import shlex
import signal

from muster.cli import options, settings
from muster.cli.parser import Parser
from muster.errors import MusterError, say
from muster.extensions.cuda import Cuda
from muster.job import environment
from muster.system.files import which


def main(argv: list[str]) -> int:
    parser = Parser(
        "env",
        "Print the environment in which extensions are built, or run a command in it.",
        "muster env -- pip install --no-build-isolation 'transformer_engine[pytorch]'",
        usage="muster env [options] [-- COMMAND...]",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of shell lines")
    options.add_placement(parser, taken=options.OPTIONS.keys() - {"python", "env", "profile"})
    given, command = parser.split(argv)
    if command and given.json:
        parser.error("--json prints the environment, so it takes no command")
    spec = settings.make_spec(settings.read(given), ["env"])
    environ = environment.for_node(spec, os.environ)
    if not which(spec.program.python, environ):
        raise MusterError(f"there is no interpreter {spec.program.python}. Check --python.")

    cuda = Cuda(spec.program.python, environ)
    variables = {"PATH": environ.get("PATH", os.defpath)} | cuda.variables()
    for root, gap in cuda.cudnn_gaps.items():
        if gap:
            instead = f"using {cuda.cudnn}" if cuda.cudnn else "`muster doctor` says how to get a whole one"
            say(f"the cuDNN in {root} lacks {gap}; {instead}")

    if command:
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and exec would pass that on
            signal.signal(ignored, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, environ | variables)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", "it has no name")
            code = 126 if isinstance(error, PermissionError) else 127
            raise MusterError(f"cannot run {command[0]!r}: {reason}. Check the command.", code) from None
    if given.json:
        print(json.dumps(variables, indent=2))
    else:
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
    return 0
