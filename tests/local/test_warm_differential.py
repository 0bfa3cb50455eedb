"""Scripts from a grammar of imports, settings and effects do the same warm, with --cold, and under plain Python.

The libraries are small stand-ins under the real names. Each module writes down all that its import could see,
and changes some shared state. As with the real ones, numpy and torch cannot be loaded twice in one process.
"""

import random
import shutil
import sys

import pytest

MODULE = """
import atexit, importlib.util, logging, os, sys, warnings
from textwrap import dedent
NAME = __name__.replace(".", "_").upper()
os.umask(umask := os.umask(0))
SAW = [
    os.environ.get(NAME), os.environ.get("SHARED"), os.path.basename(os.getcwd()), umask, len(os.sched_getaffinity(0)),
    dedent.__name__, sys.stderr.name, bool(importlib.util.find_spec("optional")),
]
os.environ.setdefault(f"DEFAULT_OF_{NAME}", "its own")
logging.getLogger(__name__).setLevel(logging.INFO)
logging.getLogger(__name__).info("is loaded")
warnings.filterwarnings("ignore", NAME)
atexit.register(print, "exit handler of", __name__)
"""
NATIVE = """
assert not hasattr(sys, NAME), "loaded twice"
setattr(sys, NAME, True)
SAW.append(os.environ.get("OMP_NUM_THREADS"))
"""
LAZY = """
class Lazy(type(sys)):
    def __getattr__(self, name):
        if name != "Trainer":
            raise AttributeError(name)
        self.Trainer = importlib.import_module("transformers.trainer").Trainer
        return self.Trainer
__all__ = ["Trainer"]
sys.modules[__name__].__class__ = Lazy
"""
LIBRARIES = {
    "numpy/__init__.py": MODULE + NATIVE,
    "tqdm/__init__.py": MODULE + "SAW.append([name for name in os.environ if name.startswith('TQDM_')])",
    "torch/__init__.py": MODULE + NATIVE + "import numpy, tqdm, random\ndefault_generator = random\ndef load(): pass\nSAW.append(tqdm.SAW)",
    "torch/_dynamo.py": MODULE + "from torch import load\nSAW.append(load.__name__)\nwarnings.warn('old', DeprecationWarning)",
    "hub/__init__.py": MODULE + "print('hub says hello')\nif not (log := logging.getLogger('hub')).handlers: log.addHandler(logging.StreamHandler())",
    "transformers/__init__.py": MODULE + "import hub, tqdm\nSAW.append(hub.SAW)" + LAZY,
    "transformers/trainer.py": MODULE + "import torch._dynamo\nSAW.append(torch._dynamo.SAW)\nclass Trainer: pass",
}  # fmt: skip
NAMES = [path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in LIBRARIES]

IMPORTS = [
    *["import torch", "import torch._dynamo", "from transformers import Trainer"] * 2,
    *("import numpy", "import tqdm", "import hub", "import transformers"),
]
VARIABLES = ["SHARED", "OMP_NUM_THREADS", "TQDM_DISABLE", "TORCH", "TORCH__DYNAMO", "HUB", "DEFAULT_OF_HUB", "UNREAD"]
SETTINGS = [
    *(f"import os; os.environ[{name!r}] = '3'" for name in VARIABLES),
    *(f"import os; os.environ[{name!r}] = format(4)" for name in VARIABLES),
    "import os; os.chdir(os.environ['HERE'] + '/vendor')",
    "import os; os.umask(0o027)",
    "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
    "import os, sys; sys.path.insert(0, os.environ['HERE'] + '/vendor')",
    "import sys; sys.path.insert(0, 'vendor')",
    "import sys, types; sys.modules.setdefault('hub', types.SimpleNamespace(SAW='a stand-in'))",
    "import textwrap; textwrap.dedent = lambda text: text",
    "import torch; torch.load = lambda: None",
    "import os, sys; sys.stderr = open(os.environ['HERE'] + '/written/stderr', 'a', 1)",
    "import os, importlib; open(os.environ['HERE'] + '/site-packages/optional.py', 'w').close(); importlib.invalidate_caches()",
    "import logging; logging.getLogger('hub').setLevel(logging.ERROR)",
    "import logging, sys; logging.getLogger('hub').addHandler(logging.StreamHandler(sys.stdout))",
    "import logging, sys; logging.basicConfig(stream=sys.stdout)",
    "import logging.config; logging.config.dictConfig({'version': 1})",
    "import warnings; warnings.simplefilter('always', DeprecationWarning)",
]
EFFECTS = [
    "print('printed')",
    "import os; os.write(1, b'written\\n')",
    "import os; print('appended', file=(file := open(os.environ['HERE'] + '/written/log', 'a'))); file.close()",
    "import sys; line = sys.stdin.readline(); import atexit; atexit.register(print, 'read', repr(line))",
    "import os; byte = os.read(0, 1); import atexit; atexit.register(print, 'read', byte)",
    "import os; os.system('echo ran >> $HERE/written/log')",
    "import os; os.mkdir(f\"{os.environ['HERE']}/written/{len(os.listdir(os.environ['HERE'] + '/written'))}\")",
    "import atexit; atexit.register(print, 'exit handler of the script')",
]
REPORT = f"""
import logging, os, sys, warnings
for name in {NAMES}:
    logger = logging.root.manager.loggerDict.get(name)
    print(name, getattr(sys.modules.get(name), "SAW", None), logger, getattr(logger, "disabled", None))
print(sorted(pair for pair in os.environ.items() if pair[0].startswith("DEFAULT_OF")), sys.stdin.read())
print([each[1].pattern for each in warnings.filters if hasattr(each[1], "pattern")])
"""


def generate(seed):
    """The files of a job. Each statement stands in the script, in a function, in an own module or in a library."""
    draw = random.Random(seed)
    statements = [*draw.sample(IMPORTS, 3), *draw.sample(SETTINGS, draw.randint(1, 3)), *draw.sample(EFFECTS, 2)]
    draw.shuffle(statements)
    if draw.random() < 0.5:  # as most scripts begin
        statements.insert(0, "import torch")
    files = {f"site-packages/{path}": text for path, text in LIBRARIES.items()}
    files |= {"vendor/tqdm.py": "SAW = 'vendored'", "written/log": "", "job.py": "# optim\n"}
    for index, statement in enumerate(statements):
        name, place = (
            f"part{index}",
            draw.choice(["script"] * 4 + ["function", "own module", "library", "library call"]),
        )
        if place == "function":
            statement = f"def {name}(): {statement}\nlist(map(lambda call: call(), [{name}]))"
        elif place == "library call":
            files[f"site-packages/{name}.py"], statement = f"def call(): {statement}", f"import {name}; {name}.call()"
        elif place != "script":
            files[f"{name}.py" if place == "own module" else f"site-packages/{name}.py"] = statement
            statement = f"import {name}"
        files["job.py"] += statement + "\n"
    files["job.py"] += REPORT
    return files


def outcome(desk, files, *launcher):
    """All that can be seen of a run from outside, and apart from that what muster said."""
    shutil.rmtree(here := desk.folder / "job", ignore_errors=True)
    for name, text in files.items():
        desk.write(f"job/{name}", text)
    env = {"HERE": str(here), "PYTHONPATH": str(here / "site-packages"), "OMP_NUM_THREADS": "1"}
    job = desk.spawn(*launcher, "job.py", cwd=here, env=env, input=b"first\nsecond\nthird\n").wait(0)
    written = {path.name: path.is_dir() or path.read_text() for path in (here / "written").iterdir()}
    said = [line for line in job.err.splitlines() if line.startswith("muster: ")]
    return (job.out, [line for line in job.err.splitlines() if line not in said], written), "\n".join(said)


def compare(desk, seeds):
    ways = set()
    for seed in seeds:
        files = generate(seed)
        plain, _ = outcome(desk, files, sys.executable, "-u")
        cold, _ = outcome(desk, files, "muster", "run", "--cold")
        warm, said = outcome(desk, files, "muster", "run")
        assert cold == plain, f"seed {seed}:\n{files['job.py']}"
        assert warm == plain, f"seed {seed}:\n{files['job.py']}\n{said}"
        ways.add("exec" if "start cold" in said else "afresh" if "not preloaded" in said else "warm")
    assert ways == {"warm", "afresh", "exec"}  # or it would prove little


def test_generated_scripts_do_the_same_warm_cold_and_under_plain_python(desk):
    compare(desk, range(50))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 1100, 100))
def test_many_more_generated_scripts_agree(desk, first):
    compare(desk, range(first, first + 100))
