"""`muster exec`: every launch beneath a command is muster's."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from harness import BIN, ROOT, until
from programs import COUNT_SIGNALS, REPORT, SLEEP

IN_PROCESS = """
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed import launch, run
run.main(["--nproc-per-node", "2", "r.py", "--", "--", "a"])
launch.launch(launch.parse_args(["r.py"]))
try:
    run.main(["--nproc-per-node", "2", "--no-python", "sh", "-c", "exit $((RANK * 7))"])
except ChildFailedError as error:
    rank, failure = error.get_first_failure()
    print("caught", rank, failure.exitcode)
run.main(["--no-python", "sh", "-c", "echo the cause >&2; exit 9"])
print("went on")
"""
TINY = """
import json, os, tokenizers, torch, transformers
words = ["<pad>", "<eos>", *map(str, range(20))]
core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<pad>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>").save_pretrained("tiny")
torch.manual_seed(0)
config = transformers.LlamaConfig(vocab_size=22, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
transformers.LlamaForCausalLM(config).save_pretrained("tiny")
os.mkdir("data")
with open("data/train.jsonl", "w") as file:
    for n in range(16):
        print(json.dumps({"text": f"{n} {n + 1} {n + 2} {n + 3}"}), file=file)
"""
SFT = (
    "--model_name_or_path tiny --dataset_name data --use_cpu --bf16 false --max_steps 3 --logging_steps 1 "
    "--per_device_train_batch_size 2 --save_strategy steps --save_steps 3 --report_to none"
)


def jobs(desk):
    return json.loads(desk.run("ps", "--all", "--json").out)


def test_each_way_to_name_a_launcher_is_caught_and_ranks_see_no_trace(desk):
    desk.write("r.py", REPORT)
    desk.write("site/sitecustomize.py", "import os\nos.environ['CUSTOMIZED'] = 'yes'")
    desk.write(
        "cli.py",
        "import os, subprocess\nassert os.environ.pop('CUSTOMIZED')\nsubprocess.run(['torchrun', 'r.py', 'child'], check=True)",
    )
    script = f"""
        python cli.py
        python -u -m torch.distributed.run r.py module
        {BIN}/deepspeed --num_gpus 1 --no_local_rank r.py path
        (PATH={BIN}:$PATH; accelerate launch r.py activated)
        (PYTHONPATH=site; torchrun r.py overwritten)
        exit 3
    """
    job = desk.run("exec", "bash", desk.write("run.sh", script), env={"PYTHONPATH": "site"}, code=3)
    assert [r["argv"][0] for r in job.reports] == ["child", "module", "path", "activated", "overwritten"]
    for report in job.reports:
        assert "MUSTER_JOB_ID" in report and (report["PYTHONPATH"], report["CUSTOMIZED"]) == ("site", "yes")
        assert "MUSTER_EXEC" not in str(report) and "on_path" not in str(report)
    assert "nothing was launched" not in job.err


def test_a_script_that_adds_to_an_empty_pythonpath_gets_what_it_would_without_muster(desk):
    desk.write("r.py", REPORT)
    desk.write("here.py", "")
    desk.write("tools/cli.py", "import here")
    line = "torchrun r.py; export PYTHONPATH=src:$PYTHONPATH; python tools/cli.py && torchrun r.py"
    job = desk.run("exec", "sh", "-c", line, env={"PYTHONPATH": None})
    assert [report.get("PYTHONPATH") for report in job.reports] == [None, "src:"]


def test_a_program_that_calls_torchs_launcher_goes_on_and_hears_of_a_failure(desk):
    desk.write("r.py", REPORT)
    job = desk.run("exec", "python", desk.write("cli.py", IN_PROCESS), code=9)
    assert [r["argv"] for r in job.reports if "MUSTER_JOB_ID" in r] == [["--", "a"], ["--local-rank=0"], ["--", "a"]]
    assert "caught 1 7" in job.out and "went on" not in job.out
    assert "the cause" in job.verdict and "Traceback" not in job.err


def test_one_line_says_when_nothing_was_launched_and_nothing_is_left_of_it(desk):
    job = desk.run(
        "exec", "python", "-c", "import sys; print(input(), 'torch' in sys.modules); exit(4)", input=b"in\n", code=4
    )
    assert job.out == "in False\n" and "nothing was launched" in job.err and job.err.count("\n") == 1
    assert os.listdir(desk.folder / ".state/muster") == []
    assert "there is no command" in desk.run("exec", "nowhere", code=127).verdict
    assert "muster exec bash run.sh" in desk.run("exec", desk.write("run.sh", ""), code=126).verdict


@pytest.mark.parametrize(("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)])
def test_a_stop_reaches_the_ranks_beneath_a_shell_once_and_they_are_waited_for(desk, number, send):
    desk.write("t.py", COUNT_SIGNALS)
    job = desk.start("exec", "bash", "-c", "torchrun --nproc-per-node 2 t.py; echo went on").wait_for("up", 2)
    send(job.process.pid, number)
    job.wait(None)
    assert (job.out.count(f"got {number.name}"), job.out.count("saved")) == (2, 2), job
    assert number == signal.SIGINT or job.code == 143


def test_nothing_outlives_a_killed_exec(desk):
    desk.start("exec", "bash", "-c", f"torchrun {desk.write('t.py', SLEEP)}; sleep 600").wait_for("up").process.kill()
    desk.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_ends_with_the_program_that_launched_it_in_process(desk, number):
    desk.write("t.py", SLEEP)
    desk.write(
        "cli.py",
        "import os, runpy\nopen('pid', 'w').write(str(os.getpid()))\nrunpy.run_module('torch.distributed.run', run_name='__main__')",
    )
    job = desk.start("exec", "python", "cli.py", "t.py").wait_for("up")
    assert len(jobs(desk)) == 1
    os.kill(int((desk.folder / "pid").read_text()), number)
    assert "Traceback" not in job.wait(128 + number).err
    until(lambda: not desk.processes())


@pytest.mark.slow
def test_the_wheels_hook_survives_a_script_that_sets_both_paths(desk):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", desk.folder], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := desk.folder / "venv"], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    with zipfile.ZipFile(next(desk.folder.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert wheel.getinfo("muster/doors/on_path/torchrun").external_attr >> 16 & 0o100
    assert (site / "muster/doors/on_path/.muster-shims").exists()
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    line = f"export PATH={venv}/bin PYTHONPATH=$PWD; python -m torch.distributed.run {desk.write('r.py', REPORT)}"
    (report,) = desk.spawn(venv / "bin/python", "-m", "muster", "exec", "sh", "-c", line).wait(0).reports
    assert "MUSTER_JOB_ID" in report and report["python"] == f"{venv}/bin/python"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("launcher", ["--nproc_per_node 2", "--multi_gpu --num_processes 2 --main_process_port 0"])
def test_trl_sft_gives_the_losses_that_it_gives_without_muster(desk, launcher):
    desk.spawn("python", desk.write("tiny.py", TINY)).wait(0)
    losses = []
    for out, front in (("theirs", []), ("ours", ["muster", "exec"])):
        words = f"trl sft {launcher} {SFT} --output_dir {out}".split()
        desk.spawn(*front, *words, env={"TMPDIR": str(desk.folder)}).wait(0, timeout=400)
        state = json.loads((desk.folder / out / "checkpoint-3/trainer_state.json").read_text())
        assert (desk.folder / out / "checkpoint-3/rng_state_1.pth").exists()  # there was a second rank
        losses.append([step["loss"] for step in state["log_history"] if "loss" in step])
    assert len(losses[0]) == 3 and losses[0] == losses[1] and len(jobs(desk)) == 1


@pytest.mark.slow
def test_fabric_run_is_caught(desk):
    desk.write(
        "t.py", "import os, lightning\nprint('world', lightning.Fabric().world_size, 'MUSTER_JOB_ID' in os.environ)"
    )
    job = desk.run("exec", "fabric", "run", "--accelerator", "cpu", "--devices", "2", "--main-port", "19732", "t.py")
    assert job.lines == ["world 2 True"] * 2
