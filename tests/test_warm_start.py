"""A warm rank behaves as a cold one, and a cold one as `python -u script.py`."""

import json
import os
import re
import sys
import textwrap
import zipfile

import pytest

# A warm rank has torch's libraries mapped before its first line. Written so that the scan sees nothing in it.
WARM = "print('warm' * ('libtorch' in open('/proc/self/maps').read()), end='', file=open('warm', 'a'))\n"

BASICS = """
import atexit, json, logging, os, signal, sys, threading, time, warnings
logging.basicConfig(stream=sys.stdout, format="%(name)s %(message)s", level=logging.INFO)
warnings.simplefilter("error", ResourceWarning)
atexit.register(print, "atexit")
import torch
from helper import NAME
def late():
    time.sleep(0.1)
    print("thread")
if __name__ == "__main__":
    logging.info("logged")
    print(sys.argv, sys.orig_argv[1:], sys.path, __file__, __package__, __spec__ and __spec__.name, NAME)
    print(sorted(globals()), type(__loader__).__name__, type(__builtins__), sys.stdout.write_through, sys.flags)
    print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []), signal.set_wakeup_fd(-1))
    print(torch.get_num_threads(), threading.active_count(), torch.__spec__.origin, type(torch.__loader__))
    print(sorted(map(str, warnings.filters)), os.getcwd(), os.umask(0), type(os.environ))
    print(sorted(name for name in os.environ if "TORCH" in name or "KMP" in name))
    unclosed = open("unclosed", "w")
    unclosed.write("flushed")
    threading.Thread(target=late).start()
"""

LOADER = """
import torch
from torch.utils.data import DataLoader, Dataset
class Squares(Dataset):
    def __len__(self): return 6
    def __getitem__(self, index): return torch.tensor(index) ** 2
class Batch(list): pass
if __name__ == "__main__":
    for context in ("fork", "spawn"):
        print([batch for batch in DataLoader(Squares(), 3, num_workers=1, collate_fn=Batch, multiprocessing_context=context)])
"""

OWN_STORES = """
import os, socket, datetime, torch, torch.distributed as dist
rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
if rank == 0:
    with socket.socket() as plain:
        plain.bind(("", port))
store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
if rank == 0:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    store.set("port", str(free))
dist.init_process_group("gloo", f"tcp://127.0.0.1:{int(store.get('port'))}", rank=rank, world_size=2)
dist.all_reduce(total := torch.ones(1))
print(total)
dist.destroy_process_group()
"""

THREADS = "import torch; print(torch.get_num_threads(), os.environ.get('OMP_NUM_THREADS'))"

# name: (files, whether torch is to be preloaded)
SHAPES = {
    "basics": ({"t.py": BASICS, "helper.py": "NAME = __name__"}, True),
    "variables first, through an own package": (
        {
            "t.py": "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'lib'))\n"
            "print(os.environ['OMP_NUM_THREADS'])\nfrom pkg import model\nprint(os.environ.get('GONE'))",
            "lib/pkg/__init__.py": "from os import environ\nenviron['OMP_NUM_THREADS'] = '2'\nprint('once a rank')",
            "lib/pkg/model.py": f"import os\nos.environ.setdefault('GONE', 'x')\ndel os.environ['GONE']\n{THREADS}",
        },
        True,
    ),
    "a computed variable": ({"t.py": f"import os\ndef up(): os.environ['OMP_NUM_THREADS'] = str(1 + 1)\nup()\n{THREADS}"}, False),
    "set-up that must run once, before a late variable": (
        {
            "t.py": "import os, tempfile, torch\ndef main():\n    os.mkdir(own := f'/{os.getcwd()}/{os.getppid()}.{os.environ[\"RANK\"]}')\n"
            "    os.environ.update(TMPDIR=own, TORCH_COMPILE_DISABLE='1')\n    print(os.path.samefile(tempfile.gettempdir(), own))\n"
            "    torch.optim.SGD([torch.ones(1, requires_grad=True)])\n    print(torch._dynamo.config.disable)\nmain()"
        },
        True,
    ),
    "a process group that outlives its destruction": (
        {
            "t.py": "import weakref, torch, torch.distributed as dist\ntorch.manual_seed(1)\ndist.init_process_group('gloo')\ngroup = weakref.ref(dist.group.WORLD)\n"
            "torch.optim.SGD([torch.ones(1, requires_grad=True)])\ndist.destroy_process_group()\nprint(group() is None, torch.manual_seed is torch.random.manual_seed)"
        },
        True,
    ),
    "an import that extends sys.path": ({"t.py": "import sys, torch.utils.cpp_extension\nprint(sys.path)"}, True),
    "data loaders": ({"t.py": LOADER}, True),
    "stores of its own": ({"t.py": OWN_STORES}, True),
    "a vendored torch": ({"t.py": "import torch; print(torch.WHOSE)", "torch/__init__.py": "WHOSE = 'mine'"}, False),
    "a module named like one of ours": ({"t.py": "import socket, ast; print(socket.A, ast.A)", "socket.py": "A = 1", "ast.py": "A = 2"}, False),
    "a seeded optimizer": (
        {
            "t.py": "import importlib.util, sys\nprint(importlib.util.find_spec('torch').origin)\nimport torch\n"
            "print('torch._dynamo' in sys.modules)\ntorch.manual_seed(1)\nnet = torch.nn.Linear(2, 1)\n"
            "step = torch.optim.AdamW(net.parameters())\nnet(torch.ones(2)).backward()\nstep.step()\nprint(net.weight)"
        },
        True,
    ),
    "every listed package": (
        {
            "t.py": "import os, numpy\nos.environ['HF_HOME'] = '/tmp/hf-elsewhere'\nimport accelerate, deepspeed\n"
            "from transformers import Trainer\nimport huggingface_hub.constants as hub, pickle\n"
            "print(hub.HF_HOME, deepspeed.get_accelerator().device_name(), pickle.dumps(Trainer), numpy.ones(2) @ [1, 2])\n"
            "print(accelerate.PartialState(cpu=True).num_processes, sorted(n for n in os.environ if 'TORCH' in n))"
        },
        True,
    ),
}  # fmt: skip


def was_warm(desk):
    marks = desk.folder / "warm"
    seen = marks.read_text()
    marks.unlink()
    return "warm" in seen


def own_words(job):
    texts = (
        re.sub(r"(?m)^muster:.*|[\d-]{10} [\d:,]{12}|^W\d{4} [\d:.]+ \d+", "", text) for text in (job.out, job.err)
    )
    return [sorted(text.splitlines()) for text in texts]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_warm_rank_behaves_as_a_cold_one(desk, shape):
    files, warm = SHAPES[shape]
    for name, text in files.items():
        desk.write(name, WARM * (name == "t.py") + text)
    first = desk.run("run", "--nproc-per-node", 2, "--no-prebuild", "t.py", "an argument")
    assert was_warm(desk) == warm and "starting again" not in first.err
    assert shape != "basics" or (desk.folder / "unclosed").read_text() == "flushed"
    second = desk.run("run", "--nproc-per-node", 2, "--no-prebuild", "--cold", "t.py", "an argument")
    assert not was_warm(desk)
    assert first.lines and own_words(first) == own_words(second)


@pytest.mark.parametrize("how", ["t.py", "./sub/../t.py", "link.py", "-m t", "-m pkg", "pkg", "app.zip"])
def test_a_rank_starts_as_python_would(desk, how):
    script = "\n".join(line for line in BASICS.splitlines() if "torch" not in line.lower())
    for folder in ("", "pkg/", "sub/"):
        desk.write(f"{folder}helper.py", "NAME = __file__")
    for name in ("t.py", "pkg/__main__.py", "sub/real.py"):
        desk.write(name, script)
    os.symlink("sub/real.py", desk.folder / "link.py")
    with zipfile.ZipFile(desk.folder / "app.zip", "w") as archive:
        archive.writestr("__main__.py", script)
        archive.writestr("helper.py", "NAME = 1")
    python = open(os.path.join(os.path.dirname(sys.executable), "muster")).readline()[2:].strip()
    assert desk.run("run", *how.split(), "x").out == desk.spawn(python, "-u", *how.split(), "x").wait(0).out


@pytest.mark.parametrize("script", ["def f():\n    raise OSError('no')\nf()", "x = (", "import nowhere"])
def test_a_traceback_is_pythons_own(desk, script):
    name = desk.write("t.py", script)
    assert desk.run("run", "--quiet", name, code=1).err.startswith(desk.spawn(sys.executable, name).wait(1).err)


def test_unseeded_random_numbers_differ_between_ranks_and_attempts(desk):
    script = """
    import os, random, time, numpy.random, torch
    print(torch.rand(1, dtype=torch.double).item(), numpy.random.rand(), random.random(), file=open("drawn", "a"))
    while len(open("drawn").read().split()) % 6:
        time.sleep(0.01)
    os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    desk.run("run", "--nproc-per-node", 2, "--max-restarts", 1, desk.write("t.py", WARM + textwrap.dedent(script)))
    assert was_warm(desk) and len(set((desk.folder / "drawn").read_text().split())) == 12


def test_the_safety_net_catches_what_the_scan_cannot_see_and_remembers(desk):
    script = WARM + f"import os\nexec(\"os.environ['OMP_NUM_THREADS'] = '2'\")\n{THREADS}"
    first = desk.run("run", "--nproc-per-node", 2, desk.write("t.py", script))
    assert first.lines == ["2 2"] * 2 and first.err.count("the script sets OMP_NUM_THREADS") == 1
    second = desk.run("run", "--nproc-per-node", 2, "t.py")
    assert second.lines == first.lines and "OMP" not in second.err
    assert "the script sets OMP_NUM_THREADS" in desk.run("run", "--dry-run", "t.py").out


@pytest.mark.parametrize("set_up", ["config.dictConfig({'version': 1})", "setLoggerClass(Loud)"])
def test_the_safety_net_catches_a_library_that_configures_logging_ahead_of_torch(desk, set_up):
    library = f"import logging.config\nclass Loud(logging.Logger): pass\nlogging.{set_up}"
    desk.write("site-packages/library.py", library)
    desk.write(
        "t.py", "import library, torch\nlog = torch.distributed.distributed_c10d.logger\nprint(log.disabled, type(log))"
    )
    env = {"PYTHONPATH": str(desk.folder / "site-packages")}
    warm, cold = (desk.run("run", *more, "t.py", env=env) for more in ([], ["--cold"]))
    assert warm.out == cold.out and "configures logging" in warm.err


PATCHES = {
    "on import": ("import library", True),
    "when called": ("import functools, harmless\nharmless.patch()", True),
    "not at all": ("import harmless", False),
}


@pytest.mark.parametrize(("opening", "patches"), PATCHES.values(), ids=PATCHES)
def test_a_preloaded_module_does_not_miss_the_patch_of_a_library_that_comes_before_it(desk, opening, patches):
    library = """
    import functools, torch.distributed.distributed_c10d as c10d
    def patch():
        c10d._get_default_group = functools.wraps(plain := c10d._get_default_group)(lambda: plain())
    """
    desk.write("site-packages/harmless.py", library)
    desk.write("site-packages/library.py", "import harmless; harmless.patch()")
    script = f"""import builtins, torch\n{opening}\nfrom torch.distributed.fsdp import (\n    _init_utils,\n)
print(hasattr(_init_utils._get_default_group, "__wrapped__"), builtins.__import__)"""
    desk.write("t.py", WARM + script)
    env = {"PYTHONPATH": str(desk.folder / "site-packages")}
    job = desk.run("run", "t.py", env=env)
    assert job.out == f"{patches} <built-in function __import__>\n" and was_warm(desk)
    assert ("a library replaces torch.distributed.distributed_c10d._get_default_group" in job.err) == patches


def test_a_node_that_is_still_importing_obeys_the_safety_net_of_another(desk, cluster):
    script = (
        "import os, time\ntime.sleep(0.5 * int(os.environ['RANK']))\nexec(\"os.environ['OMP_NUM_THREADS'] = '2'\")\n"
    )
    job = desk.run("run", "--hosts", "node[1-2]", desk.write("t.py", script + THREADS), on=cluster["node1"])
    assert job.lines == ["2 2"] * 2 and job.err.count("muster: starting again") == 1


def test_a_variable_set_late_for_the_compiler_is_heeded(desk):
    script = """
    import os, torch
    def main():
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        torch.optim.SGD([torch.ones(1, requires_grad=True)])
        print(torch._dynamo.config.verbose)
    main()
    """
    job = desk.run("run", desk.write("t.py", WARM + textwrap.dedent(script)))
    assert job.out == "True\n" and was_warm(desk) and "starting again" not in job.err


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os; VALUE = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("import socket; VALUE = 0; keep = socket.socket()", "socket"),
        (
            "import threading, time; VALUE = 0; threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
            "thread",
        ),
        ("import logging; VALUE = logging.basicConfig()", "root logger"),
        ("from mine import VALUE", "would run"),
        ("import os; VALUE = len([name for name in dict(os.environ)]) > 0; print('hello')", None),
    ],
)
def test_an_import_that_trips_a_wire_is_left_to_the_ranks(desk, source, reason):
    desk.write("site-packages/library.py", f"{source}\nimport os; PID = os.getpid()")
    desk.write("mine.py", "import os; VALUE = 5; print('run', os.environ['RANK'])")
    desk.write("t.py", "import library, os; print(library.VALUE, library.PID == os.getpid())")
    options, env = (
        ["run", "--nproc-per-node", 2, "--preload", "library"],
        {"PYTHONPATH": str(desk.folder / "site-packages")},
    )
    warm, cold = (desk.run(*options, *more, "t.py", env=env).lines for more in ([], ["--cold"]))
    assert warm == (cold if reason else ["True False"] * 2 + ["hello"] * 2)
    plan = json.loads(desk.run(*options, "--dry-run", "--json", "t.py", env=env).out)
    assert reason in plan["not_preloaded"][0] if reason else plan["preload"] == ["library"]


def plan_for(desk, command, files):
    from muster.forkserver.scan import Scan

    for name, text in files.items():
        desk.write(name, text)
    scan = Scan([str(desk.folder), str(desk.folder / "site-packages"), *sys.path[1:]], {})
    if command.startswith("-m "):
        return scan.read("module", command[3:], [])
    return scan.read("script", str(desk.folder / command), [])


@pytest.mark.parametrize(
    ("first", "why"),
    [
        ("import os\nos.environ[input()] = '1'", "sets a variable"),
        ("import os\nif os.getpid(): os.environ['MKL_NUM_THREADS'] = '1'", "sets MKL_NUM_THREADS"),
        ("import os\nos.environ.update(load())", "sets a variable"),
        ("from os import sched_setaffinity as pin\npin(0, [0])", "affinity"),
        ("import sys\nassert 'torch' not in sys.modules", "sys.modules"),
        ("import sys\nsys.stdout = open('log', 'w')", "replaces sys.stdout"),
        ("import logging.config\nlogging.config.dictConfig({})", "loggers"),
        ("import comet_ml", "must come first"),
        ("from dotenv import load_dotenv", "must come first"),
        ("import numpy\nnumpy.float = float", "patches numpy.float"),
        ("from tools import Setup as S\nS()", "edits the environment"),
    ],
)
def test_the_scan_stops_where_it_is_in_doubt_and_says_why(desk, first, why):
    tools = "import os\ndef deep(): os.putenv('A', 'b')\nclass Setup:\n    def __init__(self): deep()"
    scan = plan_for(desk, "t.py", {"t.py": f"{first}\nimport torch", "tools.py": tools})
    assert "torch" not in scan.preloads and why in scan.notes[0] and "t.py, line " in scan.notes[0]


def library(package, distribution):
    return {
        f"site-packages/{package}/__init__.py": "",
        f"site-packages/{distribution}-1.0.dist-info/METADATA": "Requires-Dist: torch>=2",
    }


LAZY_PACKAGE = (
    "import sys, typing\nif typing.TYPE_CHECKING:\n    from .fit import Fit\nelse:\n    sys.modules[__name__] = Lazy()"
)

# How the programs of docs/warm-start.md begin, in our own words: their shapes, not their text.
# name: (command, files, whether torch is preloaded, where the scan stops)
PROGRAMS = {
    "Megatron-LM": ("t.py", {
        "t.py": "import time\nBEGUN = time.time()\nimport os, warnings\nif int(os.environ.get('RANK', 0)):\n    warnings.simplefilter('ignore')\n"
        "import torch\nfrom namespace.core import layers",
        "namespace/core/__init__.py": "#" * 2_000_000,
    }, True, "over 1.5 MB"),
    "torchtitan": ("-m own.train", {
        "own/__init__.py": "try:\n    VERSION = look_up()\nexcept Exception:\n    VERSION = None",
        "own/train.py": "import torch\nfrom torch.distributed.elastic.multiprocessing.errors import record\nfrom own.loop import Loop",
        "own/loop.py": "#" * 2_000_000,
    }, True, "over 1.5 MB"),
    "nanoGPT": ("t.py", {
        "t.py": "import numpy as np, torch\nfrom net import Net\nexec(open('options.py').read())\ntorch.backends.cudnn.allow_tf32 = True",
        "net.py": "import torch.nn as nn",
    }, True, None),
    "LLaMA-Factory": ("t.py", {
        "t.py": "if __name__ == '__main__':\n    from own.tune import run\n    run()",
        "own/tune.py": "import torch\nfrom transformers import TrainerCallback\nfrom . import compatibility",
        "own/compatibility.py": "import transformers.utils.import_utils as theirs\nif is_new(): theirs.check = ours",
    }, True, "patches transformers"),
    "LitGPT": ("-m own", {
        "own/__init__.py": "import logging\nfrom own.api import Model\nlogging.getLogger('torch._dynamo').disabled = True",
        "own/api.py": "import lightning as L, torch",
        "own/__main__.py": "import torch",
    }, True, "sets up the logger"),
    "torchtune": ("t.py", {
        "t.py": "import torch\nfrom own import config",
        "own/__init__.py": "import os\ntry:\n    import speed_up\n    if 'HF_FAST' not in os.environ: os.environ['HF_FAST'] = '1'\nexcept ImportError:\n    pass",
    }, True, None),
    "TRL": ("-m own.sft", {
        "site-packages/own/__init__.py": LAZY_PACKAGE,
        "site-packages/own/sft.py": "def main():\n    import transformers\n    from own import Fit\nif __name__ == '__main__':\n    main()",
    }, True, None),
    "transformers' run_clm": ("t.py", {
        "t.py": "import datasets, torch, transformers\nfrom transformers import Trainer\nfrom transformers.utils import check_min_version\ncheck_min_version('4')",
    }, True, None),
    "DeepSpeed-Chat": ("t.py", {
        "t.py": "import os, sys, torch\nfrom transformers import get_scheduler\nimport deepspeed\n"
        "sys.path.append(os.path.join(os.path.dirname(__file__), os.path.pardir))",
    }, True, None),
    "timm": ("t.py", {
        "t.py": "import torch\nfrom own import *",
        "own/__init__.py": "import sys\ndef register(net): return sys.modules[net.__module__]\n@register\ndef small(): pass",
    }, True, "sys.modules"),
    "OpenCLIP": ("-m own.main", {
        "own/main.py": "import numpy as np, torch\ntry:\n    import tracker\nexcept ImportError:\n    tracker = None",
    }, True, None),
    "OLMo-core": ("t.py", {"t.py": "from lab_core.train import Fit", **library("lab_core", "maker_lab_core")}, True, None),
    "verl": ("-m own.sft", {
        "own/__init__.py": "import os\nos.environ.setdefault('RAY_SWITCH', '0')\nfrom .batch import Batch\nif on_npu:\n    import torch\n    torch.nested.nested_tensor = ours",
        "own/batch.py": "import numpy as np, torch",
        "own/sft.py": "import os\nos.environ['NCCL_DEBUG'] = 'WARN'\nimport torch",
    }, True, "patches torch"),
    "axolotl": ("-m own.train", {
        "own/__init__.py": "from logging.config import dictConfig\ndef set_up(): dictConfig(LOGS)\nset_up()",
        "own/train.py": "def main():\n    import torch",
    }, False, "loggers"),
    "ms-swift": ("t.py", {
        "t.py": "def choose():\n    if wanted(): import unsloth\nif __name__ == '__main__':\n    choose()\n    from lab import fit",
        **library("lab", "ms_lab"),
    }, False, "must come first"),
}  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_torch_is_preloaded_for_well_known_programs_unless_they_rule_it_out(desk, program):
    command, files, warm, why = PROGRAMS[program]
    scan = plan_for(desk, command, files)
    assert ("torch" in scan.preloads) == warm
    assert why in scan.notes[0] if why else not scan.notes
