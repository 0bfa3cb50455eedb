"""What the scan finds to preload, and how far it vouches for the code ahead of that."""

import sys

import pytest

from muster.forkserver.scan import Scan


def plan_for(desk, command, files):
    for name, text in files.items():
        desk.write(name, text)
    scan = Scan([str(desk.folder), str(desk.folder / "site-packages"), *sys.path[1:]], {})
    if command.startswith("-m "):
        return scan.read("module", command[3:], [])
    return scan.read("script", str(desk.folder / command), [])


@pytest.mark.parametrize(
    "opening",
    [
        '"""A docstring."""\nimport os, sys, logging\nlog = logging.getLogger(__name__)',
        "import os\nos.environ['OMP_NUM_THREADS'] = '2'\nprint('rank', os.environ['RANK'], file=open('log', 'a'))",
        "import warnings\nwarnings.filterwarnings('ignore')\ndef later(size=1): exec('')",
        "import numpy, tools",
        "import argparse\ndef parse(): return argparse.ArgumentParser().parse_args()\nprint(parse())",
    ],
)
def test_the_scan_vouches_for_an_opening_that_it_understands(desk, opening):
    scan = plan_for(desk, "t.py", {"t.py": f"{opening}\nimport torch", "tools.py": "import json\nSIZE = 4"})
    assert scan.steps[scan.plain_steps - 1] == ("import", "torch", [])


@pytest.mark.parametrize(
    "opening",
    [
        "import os\nos.environ[input()] = '1'",
        "import os\nif os.getpid(): os.environ['MKL_NUM_THREADS'] = '1'",
        "import os\nenviron = os.environ\nenviron.update(A='1')",
        "import os\nos.path.os.putenv('A', '1')",
        "import os\ngetattr(os, 'umask')(0)",
        "from os import sched_setaffinity as pin\npin(0, [0])",
        "from os import *\numask(0)",
        "import sys\nsys.stdout = open('log', 'w')",
        "import logging\nlogging.setLoggerClass(Loud)",
        "import numpy\nnumpy.float = float",
        "import psutil",
        "if True:\n    import psutil",
        "import os\ndef deep(): os.umask(0)\nclass Setup:\n    def __init__(self): deep()\nSetup()",
        "from tools import set_up\n@set_up\ndef main(): pass",
        "open('tqdm.py', 'w')",
    ],
)
def test_the_scan_vouches_for_nothing_after_code_that_may_change_a_setting(desk, opening):
    scan = plan_for(desk, "t.py", {"t.py": f"{opening}\nimport torch", "tools.py": "def set_up(main): pass"})
    assert scan.steps.index(("import", "torch", [])) >= scan.plain_steps


def library(package, distribution):
    return {
        f"site-packages/{package}/__init__.py": "",
        f"site-packages/{distribution}-1.0.dist-info/METADATA": "Requires-Dist: torch>=2",
    }


LAZY_PACKAGE = (
    "import sys, typing\nif typing.TYPE_CHECKING:\n    from .fit import Fit\nelse:\n    sys.modules[__name__] = Lazy()"
)

# How well-known programs begin, in our own words: their shapes, not their text.
PROGRAMS = {
    "Megatron-LM": ("t.py", {
        "t.py": "import time\nBEGUN = time.time()\nimport os, warnings\nif int(os.environ.get('RANK', 0)):\n    warnings.simplefilter('ignore')\n"
        "import torch\nfrom namespace.core import layers",
        "namespace/core/__init__.py": "#" * 2_000_000,
    }),
    "torchtitan": ("-m own.train", {
        "own/__init__.py": "try:\n    VERSION = look_up()\nexcept Exception:\n    VERSION = None",
        "own/train.py": "import torch\nfrom torch.distributed.elastic.multiprocessing.errors import record\nfrom own.loop import Loop",
        "own/loop.py": "#" * 2_000_000,
    }),
    "nanoGPT": ("t.py", {
        "t.py": "import numpy as np, torch\nfrom net import Net\nexec(open('options.py').read())\ntorch.backends.cudnn.allow_tf32 = True",
        "net.py": "import torch.nn as nn",
    }),
    "LLaMA-Factory": ("t.py", {
        "t.py": "if __name__ == '__main__':\n    from own.tune import run\n    run()",
        "own/tune.py": "import torch\nfrom transformers import TrainerCallback\nfrom . import compatibility",
        "own/compatibility.py": "import transformers.utils.import_utils as theirs\nif is_new(): theirs.check = ours",
    }),
    "LitGPT": ("-m own", {
        "own/__init__.py": "import logging\nfrom own.api import Model\nlogging.getLogger('torch._dynamo').disabled = True",
        "own/api.py": "import lightning as L, torch",
        "own/__main__.py": "import torch",
    }),
    "torchtune": ("t.py", {
        "t.py": "import torch\nfrom own import config",
        "own/__init__.py": "import os\ntry:\n    import speed_up\n    if 'HF_FAST' not in os.environ: os.environ['HF_FAST'] = '1'\nexcept ImportError:\n    pass",
    }),
    "TRL": ("-m own.sft", {
        "site-packages/own/__init__.py": LAZY_PACKAGE,
        "site-packages/own/sft.py": "def main():\n    import transformers\n    from own import Fit\nif __name__ == '__main__':\n    main()",
    }),
    "transformers' run_clm": ("t.py", {
        "t.py": "import datasets, torch, transformers\nfrom transformers import Trainer\nfrom transformers.utils import check_min_version\ncheck_min_version('4')",
    }),
    "DeepSpeed-Chat": ("t.py", {
        "t.py": "import os, sys, torch\nfrom transformers import get_scheduler\nimport deepspeed\n"
        "sys.path.append(os.path.join(os.path.dirname(__file__), os.path.pardir))",
    }),
    "timm": ("t.py", {
        "t.py": "import torch\nfrom own import *",
        "own/__init__.py": "import sys\ndef register(net): return sys.modules[net.__module__]\n@register\ndef small(): pass",
    }),
    "OpenCLIP": ("-m own.main", {
        "own/main.py": "import numpy as np, torch\ntry:\n    import tracker\nexcept ImportError:\n    tracker = None",
    }),
    "OLMo-core": ("t.py", {"t.py": "from lab_core.train import Fit", **library("lab_core", "maker_lab_core")}),
    "verl": ("-m own.sft", {
        "own/__init__.py": "import os\nos.environ.setdefault('RAY_SWITCH', '0')\nfrom .batch import Batch\nif on_npu:\n    import torch\n    torch.nested.nested_tensor = ours",
        "own/batch.py": "import numpy as np, torch",
        "own/sft.py": "import os\nos.environ['NCCL_DEBUG'] = 'WARN'\nimport torch",
    }),
    "axolotl": ("-m own.train", {
        "own/__init__.py": "from logging.config import dictConfig\ndef set_up(): dictConfig(LOGS)\nset_up()",
        "own/train.py": "def main():\n    import torch",
    }),
    "ms-swift": ("t.py", {
        "t.py": "def choose():\n    if wanted(): import unsloth\nif __name__ == '__main__':\n    choose()\n    from lab import fit",
        **library("lab", "ms_lab"),
    }),
}  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_torch_is_preloaded_for_well_known_programs(desk, program):
    assert "torch" in plan_for(desk, *PROGRAMS[program]).preloads
