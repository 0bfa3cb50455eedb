"""A warm rank behaves as a cold one, and a cold one as `python -u script.py`."""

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
            "t.py": "import os, numpy\nos.environ['HF_HOME'] = '/tmp/hf-elsewhere'\nimport accelerate, deepspeed, torch\n"
            "from transformers import Trainer\nimport datasets, peft, lightning\nfrom trl import SFTTrainer\nimport huggingface_hub.constants as hub, pickle\n"
            "print(hub.HF_HOME, deepspeed.get_accelerator().device_name(), pickle.dumps(Trainer), numpy.ones(2) @ [1, 2])\n"
            "print(datasets.config.HF_DATASETS_CACHE, lightning.fabric.utilities.rank_zero_only.rank, torch.compile.__code__.co_filename)\n"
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
        re.sub(r"(?m)^muster:.*\n|[\d-]{10} [\d:,]{12}|^W\d{4} [\d:.]+ \d+", "", text) for text in (job.out, job.err)
    )
    return [sorted(text.splitlines()) for text in texts]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_warm_rank_behaves_as_a_cold_one(desk, shape):
    files, warm = SHAPES[shape]
    for name, text in files.items():
        desk.write(name, WARM * (name == "t.py") + text)
    first = desk.run("run", "--nproc-per-node", 2, "--no-prebuild", "t.py", "an argument")
    assert was_warm(desk) == warm and ("ranks start cold" in first.err) == ("computed" in shape)
    assert ("not preloaded" in first.err) == ("late variable" in shape)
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


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os; VALUE = os.environ.get('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("import socket; VALUE = 0; keep = socket.socket()", "socket"),
        (
            "import threading, time; VALUE = 0; threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
            "thread",
        ),
        ("import signal; VALUE = signal.signal(signal.SIGUSR1, print)", "signal"),
        ("import os; VALUE = os.umask(0o77)", "umask"),
        ("from mine import VALUE", "would run"),
        ("VALUE = print('hello')", None),
    ],
)
def test_an_import_that_trips_a_wire_is_left_to_the_ranks(desk, source, reason):
    desk.write("site-packages/library.py", f"{source}\nimport os; PID = os.readlink('/proc/self')")
    desk.write("mine.py", "import os; VALUE = 5; print('run', os.environ['RANK'])")
    desk.write("t.py", "import library, os; print(library.VALUE, library.PID == str(os.getpid()))")
    options = ["run", "--nproc-per-node", 2, "--preload", "library"]
    env = {"PYTHONPATH": str(desk.folder / "site-packages")}
    warm, cold = (desk.run(*options, *more, "t.py", env=env) for more in ([], ["--cold"]))
    assert warm.lines == (cold.lines if reason else ["None False"] * 2 + ["hello"] * 2)
    assert re.search(f"not preloaded: library .*{reason}", warm.err) if reason else "not preloaded" not in warm.err
