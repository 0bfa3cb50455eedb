"""With the real libraries: nothing is done twice, and no module was imported under other settings than the rank's."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from harness import need, need_programs

OPTIMIZER = "torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)"


def run(desk, script, *options, libraries=None, env=None, **settings):
    """`libraries` are installed, so the scan does not read them."""
    for name, text in (libraries or {}).items():
        desk.write(f"site-packages/{name}.py", text)
    env = {"PYTHONPATH": str(desk.folder / "site-packages"), **(env or {})}
    return desk.run("run", "--no-prebuild", *options, desk.write("t.py", script), env=env, **settings)


def notes(job):
    return [line for line in job.err.splitlines() if line.startswith(("muster: not preloaded", "muster: ranks start"))]


def build_library(desk, name, source):
    need_programs("gcc")
    desk.write(f"{name}.c", source)
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", f"{name}.c", "-o", name], cwd=desk.folder, check=True)
    return str(desk.folder / name)


def test_a_variable_set_late_in_a_main_that_a_library_calls_is_heeded_and_repeats_nothing(desk):
    script = f"""
    import os, sys, time, torch, typer
    def main():
        os.environ.update(TORCHINDUCTOR_CACHE_DIR="inductor-cache", TORCHDYNAMO_VERBOSE="1")
        print("read", sys.stdin.read().split(), file=open("out.txt", "a"))
        torch.save(torch.ones(1), f"saved.{{len(os.listdir())}}")
        {OPTIMIZER}
        print(torch._dynamo.config.verbose, os.path.isdir("inductor-cache"))
        print(torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(torch.zeros(1)).item())
    typer.run(main)
    """
    job = run(desk, script, input=b"a\nb\n")
    assert (desk.folder / "out.txt").read_text() == "read ['a', 'b']\n" and len([*desk.folder.glob("saved.*")]) == 1
    assert job.out == "True True\n1.0\n" and len(notes(job)) == 1 and "torch._dynamo (TORCH" in notes(job)[0]


@pytest.mark.slow
def test_a_variable_is_heeded_however_late_it_is_set(desk):
    script = f"import os, time, torch\ntime.sleep(125)\nos.environ['TORCHDYNAMO_VERBOSE'] = format(1)\n{OPTIMIZER}\n"
    assert run(desk, script + "print(torch._dynamo.config.verbose)", timeout=200).out == "True\n"


@pytest.mark.slow
def test_a_rank_that_computes_for_long_ahead_of_its_import_stops_waiting_to_exec(desk):
    script = "import yaml\nwhile 'RANK=0' not in open('/proc/self/environ').read(): sum(range(10**6))\nimport numpy"
    assert "computes for 20 s" in notes(run(desk, script))[0]


def test_a_library_sets_a_variable_between_two_imports_of_one_package(desk):
    script = "import torch, nocompile\nimport torch._dynamo\nprint(torch._dynamo.config.disable)"
    job = run(desk, script, libraries={"nocompile": "import os; os.environ['TORCH_COMPILE_DISABLE'] = '1'"})
    assert job.out == "True\n"


def test_numpy_sees_a_variable_of_its_native_library_that_a_preloaded_module_sets(desk):
    script = "import single, numpy, os\nnumpy.ones((300, 300)) @ numpy.ones((300, 300))\nprint(len(os.listdir('/proc/self/task')))"
    libraries = {"single": "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'"}
    assert run(desk, script, "--preload", "single", libraries=libraries, env={"OMP_NUM_THREADS": "2"}).out == "1\n"


def test_the_scripts_own_copy_of_a_module_that_comes_with_torch_is_the_one_used(desk):
    desk.write("vendor/tqdm.py", "class tqdm: pass\nvendored = True")
    script = """
    import os, sys
    sys.path.insert(0, os.environ.get("VENDOR", "vendor"))
    import tqdm; print(hasattr(tqdm, "vendored"))
    import torch; print(torch.hub.tqdm is tqdm.tqdm)
    """
    assert run(desk, script).out == "True\nTrue\n"


def test_a_variable_that_a_module_finds_by_its_prefix_may_differ_between_ranks(desk):
    script = """
    import os
    os.environ["TQDM_DISABLE"] = os.environ["RANK"].replace("0", "")
    import torch, tqdm
    print(os.environ["RANK"], tqdm.tqdm(range(3), file=open(os.devnull, "w")).disable)
    """
    assert run(desk, script, "--nproc-per-node", 2).lines == ["0 False", "1 True"]


def test_torch_sees_a_patch_of_the_standard_library(desk):
    script = "import warnings\ndef quiet(*_, **__): pass\nwarnings.warn = quiet\nimport torch\n"
    job = run(desk, script + "print(torch.autograd.profiler.warn is quiet)")
    assert job.out == "True\n"
    assert notes(job) == ["muster: ranks start cold: warnings.warn is patched before the import"]


def test_a_package_that_the_script_installs_is_found_by_torch(desk):
    desk.write("wheel/optree/__init__.py", "")
    desk.write("wheel/optree-99.0.dist-info/METADATA", "Name: optree\nVersion: 99.0")
    script = """
    import subprocess
    subprocess.run("cp -r wheel/* site-packages && echo installed", shell=True)
    import torch
    print(torch.utils._pytree._cxx_pytree_exists)
    """
    assert run(desk, script, libraries={"other": ""}).out == "installed\nTrue\n"


def test_a_stream_that_is_replaced_after_torchs_import_gets_the_log_of_a_later_one(desk):
    script = """
    import torch, teelib
    teelib.tee("out.err")
    import transformers
    transformers.logging.get_logger("transformers").warning("kept?")
    """
    run(desk, script, libraries={"teelib": "import sys\ndef tee(path): sys.stderr = open(path, 'w', 1)"})
    assert "kept?" in (desk.folder / "out.err").read_text()


def test_an_import_changes_loggers_and_exit_handlers_when_the_rank_makes_it(desk):
    script = """
    import atexit, logging, sys
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    atexit.register(lambda: print(len(mp.active_children())))
    import torch, transformers, multiprocessing as mp
    print(logging.getLogger("huggingface_hub").level)
    mp.Process(target=mp.Event().wait, args=(0.3,)).start()
    """
    job = run(desk, script)
    assert job.out == "30\n0\n" and not notes(job)


def test_no_class_of_a_lazy_package_reaches_a_rank_unchecked(desk):
    script = """
    import torch, transformers
    from transformers import Trainer
    import sys
    print("transformers.models.gpt2.modeling_gpt2" in sys.modules)
    from transformers import GPT2LMHeadModel
    print("transformers.models.gpt2.modeling_gpt2" in sys.modules)
    """
    job = run(desk, script)
    assert job.out == "False\nTrue\n" and not notes(job)


def test_a_library_sees_the_default_dtype_that_the_script_has_set(desk):
    script = "import torch\ntorch.set_default_dtype(torch.float64)\nimport constants\nprint(constants.ONE.dtype)"
    job = run(desk, script, "--preload", "constants", libraries={"constants": "import torch\nONE = torch.ones(1)"})
    assert job.out == "torch.float64\n"


def test_a_whole_stack_that_is_imported_afresh_still_trains(desk):
    script = """
    import os, torch
    import transformers  # the part of it that the rank has by now stays
    print("begun")
    os.chdir("site-packages")
    import datasets, pandas, pyarrow, yaml
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    data = datasets.Dataset.from_pandas(pandas.DataFrame({"input_ids": [[1, 2]] * 4})).map(lambda row: {"labels": [1, 2]})
    model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_positions=2, n_embd=4, n_layer=1, n_head=1))
    arguments = TrainingArguments("out", max_steps=1, use_cpu=True)
    print(Trainer(model, arguments, train_dataset=data).train().global_step, os.path.basename(torch._dynamo.config.debug_dir_root[:-20]))
    try:
        yaml.load("[", yaml.CLoader)
    except yaml.YAMLError:
        print("one copy of yaml")
    """
    job = run(desk, script, libraries={"other": ""})
    assert job.out.count("begun") == 1 and job.out.endswith("1 site-packages\none copy of yaml\n")
    assert "the working folder changes" in notes(job)[0]


def test_a_rank_that_can_neither_drop_torch_nor_start_again_fails_and_the_next_attempt_is_right(desk):
    source = """
    #include <Python.h>
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native"};
    PyObject *PyInit_native(void) { write(1, "unseen\\n", 7); setenv("OMP_NUM_THREADS", "1", 1); return PyModule_Create(&module); }
    """
    headers = sysconfig.get_path("include")
    build_library(desk, "native.so", source.replace("<Python.h>", f'"{headers}/Python.h"'))
    job = run(
        desk, "import native, torch\nprint(torch.get_num_threads())", "--max-restarts", 1, env={"OMP_NUM_THREADS": "2"}
    )
    assert job.out == "unseen\nunseen\n1\n" and "has done too much to start again" in job.err


STREAMS = """
import io, sys
for stream in (sys.stdin, sys.stdout, sys.stderr):
    print(stream, stream.buffer, stream.seekable(), stream.line_buffering, stream.write_through, stream.errors)
    stream.reconfigure(encoding="utf-8")
sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
print(sys.stdin.read(), sys.flags, sorted(sys.modules))
"""


@pytest.mark.parametrize("options", [[], ["--cold"]])
def test_a_rank_has_the_streams_flags_and_modules_of_a_new_interpreter(desk, options):
    job = run(desk, STREAMS, *options, input=b"typed")
    plain = subprocess.run([sys.executable, "-u", "t.py"], cwd=desk.folder, input=b"typed", capture_output=True)
    assert job.bytes == plain.stdout


@pytest.mark.parametrize("options", [[], ["--cold"]])
def test_start_up_code_that_looks_at_the_rank_sees_it(desk, options):
    libraries = {"sitecustomize": "import os, sys; sys.seen_rank = os.environ.get('RANK')"}
    script = "import sys; print(sys.seen_rank, f'\\0RANK={sys.seen_rank}' in open('/proc/self/environ').read())"
    job = run(desk, script, "--nproc-per-node", 2, *options, libraries=libraries)
    assert job.lines == ["0 True", "1 True"]
    assert notes(job) == ([] if options else ["muster: ranks start cold: sitecustomize or a .pth file reads RANK"])


def test_an_execed_rank_shows_its_stack_and_its_traceback(desk):
    script = "import sys\ndef wait():\n    print('up')\n    raise OSError(sys.stdin.readline())\nwait()"
    job = desk.start("run", "--cold", desk.write("t.py", script), stdin=subprocess.PIPE).wait_for("up\n")
    assert "in wait" in desk.run("stacks").out
    job.process.communicate(b"the cause\n")
    assert "OSError: the cause" in job.wait(1).verdict and "line 4, in wait" in job.verdict


@pytest.mark.parametrize("name", ["tool.so", "libtcmalloc.so.4"])
def test_a_preloaded_library_meets_each_rank_unless_it_is_a_known_allocator(desk, name):
    source = '__attribute__((constructor)) static void start(void) { if (getenv("RANK")) dprintf(1, "met %s\\n", getenv("RANK")); }'
    library = build_library(desk, name, f"#include <stdio.h>\n#include <stdlib.h>\n{source}")
    job = run(desk, "import numpy", "--nproc-per-node", 2, env={"LD_PRELOAD": library})
    (note,) = notes(job)
    assert name in note and (job.lines, "cold" in note) == (
        (["met 0", "met 1"], True) if "tool" in name else ([], False)
    )


def test_ranks_are_execed_under_a_profiler_and_only_then(desk):
    script = "print('RANK=0' in open('/proc/self/environ').read())\nimport numpy"
    job = run(desk, script, env={"NSYS_PROFILING_SESSION_ID": "1"})
    assert job.out == "True\n" and "nsys" in notes(job)[0]
    assert run(desk, script).out == "False\n"


def test_a_trainer_script_stays_warm_and_each_rank_draws_its_own_values(desk):
    script = """
    import json, multiprocessing, os, threading, time
    import yaml, torch  # the scan does not know yaml, so from here on every check is made
    from transformers import Trainer
    import datasets, lightning, multiprocess, sympy.core.random, torchmetrics, transformers.utils.hub as hub
    own = [multiprocessing.current_process().authkey.hex(), multiprocess.current_process().authkey.hex()]
    own += [hub.SESSION_ID, sympy.core.random.rng.random(), threading.main_thread().native_id]
    ranks = [lightning.fabric.utilities.rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
    print(json.dumps({"rank": os.environ["RANK"], "own": own, "ranks": ranks, "pid": os.getpid(), "names": list(os.environ)}))
    """
    job = run(desk, script, "--nproc-per-node", 2)
    first, second = job.reports
    assert not notes(job) and not set(first["own"]) & set(second["own"]) and first["own"][-1] == first["pid"]
    assert (first["ranks"], second["ranks"]) == ([0, 0], [1, 1]) and not any("ARROW" in name for name in first["names"])


@pytest.mark.parametrize(
    "value", ["random.Random().random()", "uuid.uuid4()", "os.getpid()", "dict(os.environ)['RANK']"]
)
def test_what_a_library_works_out_for_its_process_differs_between_ranks(desk, value):
    source = (
        "RNG = random.Random()\ndef value(): return RNG.random()"
        if "Random" in value
        else f"VALUE = {value}\ndef value(): return VALUE"
    )
    options = ["--nproc-per-node", 2, "--preload", "drawn"]
    job = run(
        desk, "import drawn; print(drawn.value())", *options, libraries={"drawn": f"import os, random, uuid\n{source}"}
    )
    assert len(set(job.lines)) == 2 and bool(notes(job)) != ("Random" in value)


def test_a_file_that_only_a_preloaded_library_holds_is_flushed_at_exit(desk):
    script = "import keeper\nkeeper.Log.files.append(open('log', 'w'))\nkeeper.Log.files[0].write('kept')"
    run(desk, script, "--preload", "keeper", libraries={"keeper": "class Log:\n    files = []"})
    assert (desk.folder / "log").read_text() == "kept"


def test_a_cached_function_has_no_answer_from_an_import_that_the_rank_has_not_made_yet(desk):
    libraries = {
        "kit/__init__": "import functools, os\n@functools.cache\ndef level(): return os.environ.get('LEVEL')",
        "kit/late": "import kit\nLEVEL = kit.level()",
    }
    script = "import kit, os\nos.environ['LEVEL'] = format(2)\nimport kit.late\nprint(kit.late.LEVEL)"
    assert run(desk, script, "--preload", "kit,kit.late", libraries=libraries).out == "2\n"


def test_an_import_hook_of_the_scripts_sees_a_preloaded_module_load(desk):
    script = """
    import importlib.machinery, sys, kit
    class Hook:
        def find_spec(self, name, path, target=None):
            if name == "kit.inner":
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                spec.loader.exec_module = lambda module: setattr(module, "hooked", True)
                return spec
    sys.meta_path.insert(0, Hook())
    import kit.outer
    print(kit.inner.hooked)
    """
    libraries = {"kit/__init__": "", "kit/outer": "import kit.inner", "kit/inner": "hooked = False"}
    assert run(desk, script, "--preload", "kit.outer", libraries=libraries).out == "True\n"


def test_an_upgrade_between_attempts_retires_the_server(desk):
    script = """
    import os, pathlib, verlib, verlib.late
    print(verlib.V, verlib.late.V, verlib.PID == str(os.getpid()))
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        for file in pathlib.Path(verlib.__file__).parent.glob("*.py"):
            file.write_text(file.read_text().replace("V = 1", "V = 20"))
        raise SystemExit(1)
    """
    libraries = {"verlib/__init__": "import os\nV = 1\nPID = os.readlink('/proc/self')", "verlib/late": "V = 1"}
    job = run(desk, script, "--preload", "verlib", "--max-restarts", 1, libraries=libraries)
    assert job.out == "1 1 False\n20 20 False\n"


def test_nvml_may_leave_its_thread_and_is_started_again_in_each_rank(desk):
    source = """
    #include <pthread.h>
    #include <unistd.h>
    static int owner, users;
    int nvmlInit_v2(void) {
        if (owner != getpid()) { users = 0; pthread_create(&(pthread_t){0}, 0, (void *(*)(void *))pause, 0); }
        owner = getpid();
        return !++users;
    }
    int nvmlShutdown(void) { return users ? !users-- : 1; }
    int is_started(void) { return owner == getpid() && users; }
    """
    path = build_library(desk, "libnvidia-ml.so.1", source)
    libraries = {
        "stats": f"import ctypes, os\nnvml = ctypes.CDLL({path!r})\nnvml.nvmlInit_v2()\nPID = os.readlink('/proc/self')"
    }
    script = "import os, stats; print(stats.nvml.is_started(), stats.PID == str(os.getpid()))"
    assert run(desk, script, "--preload", "stats", libraries=libraries).out == "1 False\n"


def test_a_variable_that_the_scan_cannot_work_out_costs_only_that_run_its_preload(desk):
    script = "import os\nos.environ['HF_HUB_VERBOSITY'] = {}\nimport transformers, logging\nprint(logging.getLogger('huggingface_hub').level)"
    first, second = (run(desk, script.format(value)) for value in ("'ERROR'.lower()", "'error'"))
    assert first.out == second.out == "40\n" and "HF_HUB_VERBOSITY" in notes(first)[0] and not notes(second)


def test_an_import_that_failed_is_tried_again_in_the_next_run(desk):
    libraries = {
        "fussy": "import os\nPID = os.readlink('/proc/self')\nif 'LOADED' not in os.environ: raise ImportError('no module load')"
    }
    job = run(
        desk,
        "import os, fussy; print(fussy.PID == str(os.getpid()))",
        "--preload",
        "fussy",
        libraries=libraries,
        code=1,
    )
    assert "its import failed" in notes(job)[0] and "no module load" in job.verdict
    env = {"PYTHONPATH": str(desk.folder / "site-packages"), "LOADED": "1"}
    assert desk.run("run", "--preload", "fussy", "t.py", env=env).out == "False\n"


CALLER = """
import sys, muster
def first(): import fussy
def second(): import fussy
muster.launch(globals()[sys.argv[1]], preload=["fussy"], env={"SOCKETS": sys.argv[2]})
"""
FUSSY = {"fussy": "import os, socket\nkept = [socket.socket() for _ in range(int(os.environ['SOCKETS']))]"}


def test_a_rejection_is_said_in_every_run_until_muster_clean_forgets_it(desk):
    assert "socket" in notes(run(desk, "import fussy", "--preload", "fussy", libraries=FUSSY, env={"SOCKETS": "1"}))[0]
    again, env = ["run", "--preload", "fussy"], {"PYTHONPATH": str(desk.folder / "site-packages"), "SOCKETS": "0"}
    assert "socket" in notes(desk.run(*again, "t.py", env=env))[0]
    assert "socket" in json.loads(desk.run(*again, "--dry-run", "--json", "t.py", env=env).out)["not_preloaded"][0]
    assert "not to preload" in desk.run("clean").out
    assert not notes(desk.run(*again, "t.py", env=env))


def test_launch_keeps_the_rejections_of_two_functions_apart(desk):
    desk.write("site-packages/fussy.py", FUSSY["fussy"])
    command, env = [sys.executable, desk.write("caller.py", CALLER)], {"PYTHONPATH": str(desk.folder / "site-packages")}
    jobs = [desk.spawn(*command, *words.split(), env=env).wait(0) for words in ("first 1", "second 0", "first 0")]
    assert [bool(notes(job)) for job in jobs] == [True, False, True]


def test_a_launched_function_that_never_imports_torch_runs_once(desk):
    script = """
    import sys, muster
    sys.modules["torch"] = sys  # as if the caller had imported it
    print(muster.launch(lambda: "RANK=0" in open("/proc/self/environ").read()))
    """
    assert desk.spawn(sys.executable, desk.write("caller.py", script)).wait(0).out == "[False]\n"


@pytest.mark.parametrize("how", ["cores", "exclusive"])
def test_bound_ranks_stay_warm_and_have_the_threads_of_a_process_that_started_bound(desk, how):
    need(len(os.sched_getaffinity(0)) >= 2, "this needs two CPUs")
    script = f"""
    import os, sys
    print("preloaded:", "libtorch" in open("/proc/self/maps").read(), file=sys.stderr)
    import numpy, torch
    {OPTIMIZER}
    numpy.ones((300, 300)) @ numpy.ones((300, 300)), torch.ones(1 << 20).sin()
    print(os.sched_getaffinity(0), torch.get_num_threads(), torch._inductor.config.decide_compile_threads(), len(os.listdir("/proc/self/task")))
    """
    options, env = ["--bind", how, "--nproc-per-node", 2], {"OMP_NUM_THREADS": None}
    warm, cold = (run(desk, script, *options, *more, env=env) for more in ([], ["--cold"]))
    assert warm.lines == cold.lines and len(set(warm.lines)) == 2 and not notes(warm)
    assert warm.err.count("preloaded: True") == 2
