"""The same command goes to the real peer and to muster, and the ranks must not be able to tell."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
from harness import BIN, TORCH, need
from peers import PROBE, free_port, seen

from muster.cli.dialects import deepspeed, torchrun_options

UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# docs/migrating.md has a row for each of these.
ONLY_MUSTERS = (
    r"MUSTER_.*|PWD|CUDA_HOME|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|(TRITON_CACHE|TORCH_EXTENSIONS)_DIR"
)
# Shells and the peers' own imports leave these behind; no launcher means to set them.
BY_THE_WAY = r"_|SHLVL|OLDPWD|LC_CTYPE|TORCHINDUCTOR_CACHE_DIR|PYTORCH_NVML_BASED_CUDA_CHECK"

TORCHRUN = [
    "probe.py",
    "--nproc-per-node 2 probe.py --lr 3e-4 --nproc-per-node 7 -m",
    "--nproc_per_node=3 --max_restarts=2 --role=learner probe.py 'two words' '' \"it's\" '*' 'é;$(id)'",
    "--nproc-per-node cpu probe.py",
    "--nproc-per-node auto --standalone --rdzv-id ignored --rdzv-backend etcd probe.py",
    "--stand --nproc-per 2 --max-r 1 --no-p ./probe.py",
    "--nnodes 1:1 --node_rank 0 --master_addr localhost --master_port PORT --nproc_per_node 2 probe.py",
    "--rdzv-endpoint 127.0.0.1:PORT --rdzv-id seven probe.py",
    "--rdzv-backend c10d --rdzv-endpoint localhost:0 --rdzv-id eight --rdzv-conf read_timeout=9 probe.py",
    "--rdzv-backend c10d --rdzv-endpoint localhost:PORT --local-addr 127.0.0.1 --node-rank 3 probe.py",
    "PET_NPROC_PER_NODE=2 PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=localhost PET_MASTER_PORT=PORT probe.py",
    "PET_NPROC_PER_NODE=3 PET_MODULE=1 PET_STANDALONE=0 PET_TEE=1 --nproc-per-node 2 probe",
    "RANK=5 WORLD_SIZE=9 MASTER_ADDR=elsewhere MASTER_PORT=1 --nproc-per-node 2 probe.py",
    "OMP_NUM_THREADS=3 TORCH_NCCL_ASYNC_ERROR_HANDLING=0 --nproc-per-node 2 probe.py",
    "-m --nproc-per-node 2 probe x",
    "--nproc-per-node 2 probe.py '${local_rank}' 'a$local_rank' '$$' '$HOME' '${rank}' '$'",
    "--nproc-per-node 2 'probe${local_rank}.py'",
    "-- probe.py -- a",
    "--nproc-per-node 1 probe.py -- a -- b",
    "probe.py a -- b",
    "PYTHON_EXEC=./wrapper --nproc-per-node 2 -m probe",
    "--virtual-local-rank --nproc-per-node 2 probe.py '${local_rank}'",
    "CUDA_VISIBLE_DEVICES=5,3,1 --virtual_local_rank --nproc-per-node 2 probe.py",
    "--signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5 --monitor-interval 0.05 --start-method fork probe.py",
    "--log-dir logs --nproc-per-node 2 probe.py",
    "--log-dir logs -r 3 --nproc-per-node 2 --logs-specs default probe.py",
    "--log_dir=logs -r 0:1,1:2 -t 1:1,2:3 --nproc-per-node 3 probe.py",
    "--log-dir logs -mt3 --role w --local-ranks-filter 1 --nproc-per-node 2 probe",
    "--local-ranks-filter 0,2 --nproc-per-node 3 probe.py",
    "--log-dir /dev/null -t 3 --nproc-per-node 2 probe.py",
    "'TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE=<${rank} ${role_name}> ' -t 2 --nproc-per-node 2 probe.py",
    "--log-dir logs -t 0:3,1:1 --duplicate-stdout-filters 'pear,, r,fig' --duplicate-stderr-filters plum"
    " --nproc-per-node 3 probe.py",
]
DEEPSPEED = [
    "probe.py --deepspeed ds.json",
    "LOCAL_SIZE=3 probe.py",
    "--num_gpus 2 probe.py 'two words' '$HOME' '${local_rank}' --num_gpus 5",
    "--num_accelerators=2 --num_nodes=1 --master_port=PORT --master_addr=ignored probe.py",
    "--num_g 2 --no_l --mod -q probe -- a",
    "--no_python --num_gpus 2 --num_nodes -1 --log_level warning ./probe.py a",
    "LOCAL_SIZE=4 --include localhost:3,1,1 probe.py",
    "LOCAL_SIZE=3 -e localhost:1 --launcher OpenMPI probe.py",
    "LOCAL_SIZE=4 CUDA_VISIBLE_DEVICES=1,3 probe.py",
    "LOCAL_SIZE=4 CUDA_VISIBLE_DEVICES=1,2,3 -i localhost:2,3 probe.py",
    "--hostfile /dev/null --num_gpus 2 probe.py",
    "-H hosts --no_ssh_check --master_addr 127.0.0.1 -i localhost probe.py",
    "-H hosts --no_ssh_check --master_addr 127.0.0.1 -e other@localhost:0 probe.py",
    "-H hosts --no_ssh --node_rank 0 --master_addr localhost --num_nodes 1 --master_port PORT probe.py",
    "--num_gpus 2 --enable_each_rank_log logs/each probe.py",
    "OMP_NUM_THREADS=7 --num_gpus 1 --bind_cores_to_rank --bind_core_list CORE probe.py",
]


def outcome(desk, out, err, port):
    """All that a user can see of a run, less what is random."""

    def steady(text):
        text = re.sub(rf"\b{port}\b", "PORT", re.sub(UUID, "UUID", text.removeprefix(f"{desk.folder}/")))
        return re.sub(r"\d{14}(?=_rank)", "TIME", re.sub(r"(?<=_)\w{8}(?=/|$)", "RANDOM", text))

    facts = {}
    for number, rank in enumerate(seen(desk)):
        env = {
            name: steady(value) if name.startswith(("MASTER", "TORCHELASTIC")) else value
            for name, value in rank.pop("env").items()
            if not re.fullmatch(f"{ONLY_MUSTERS}|{BY_THE_WAY}", name)
        }
        env["PATH"] = list(dict.fromkeys(env["PATH"].split(":")))
        env.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        env["PYTHONPATH"] = re.sub(r"^[^:]*/forkserver/path:?", "", env.get("PYTHONPATH", ""))  # under --no-python
        if env["MASTER_PORT"] != "PORT":  # the launcher chose where to meet
            env["MASTER_PORT"], env["MASTER_ADDR"] = env["MASTER_PORT"].isdigit(), bool(env["MASTER_ADDR"])
        facts |= {f"rank {number} {name}": value for name, value in (rank | env).items()}
    facts |= {
        steady(str(path.relative_to(desk.folder))): path.is_file() and sorted(path.read_text().splitlines())
        for path in desk.folder.glob("logs/**/*")
    }
    shutil.rmtree(desk.folder / "logs", ignore_errors=True)
    said = [sorted(line for line in text.splitlines() if "said " in line) for text in (out, err)]
    return facts | {"said": said}


def assert_same(ours, theirs):
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    assert not differing, "\n".join(f"{key}: {ours.get(key)!r}, not {theirs.get(key)!r}" for key in differing)


@pytest.mark.parametrize(
    ("peer", "shape"), [*(("torchrun", s) for s in TORCHRUN), *(("deepspeed", s) for s in DEEPSPEED)]
)
def test_ranks_get_the_arguments_variables_and_logs_that_the_real_peer_gives(desk, peers, peer, shape):
    if peer == "torchrun" and TORCH < (2, 13):
        pytest.skip("muster follows the later torchrun, whose default run id is a UUID")
    if "--bind" in shape:
        need(shutil.which("numactl"), "the real deepspeed binds with numactl")
    for name in ("probe.py", "probe0.py", "probe1.py"):
        desk.write(name, PROBE)
    desk.write("wrapper", f'#!/bin/sh\nWRAPPED="$RANK $*" exec {sys.executable} "$@"\n')
    desk.write("hosts", "# a comment\nlocalhost slots=3\n\nother slots=2 # another\n")
    port, core = free_port(), str(max(os.sched_getaffinity(0)))
    argv = shlex.split(re.sub(r"\bPORT\b", str(port), shape).replace("CORE", core))
    env = {"TMPDIR": str(desk.folder), "HOME": str(desk.folder)}
    while re.match(r"[A-Z_]+=", argv[0]):
        env.update([argv.pop(0).split("=", 1)])

    code, out, err = peers.run(peer, argv, desk.folder, desk.env | env)
    assert code == 0, err
    theirs = outcome(desk, out, err, port)
    job = desk.run(peer, *argv, env=env)
    assert theirs["rank 0 RANK"] == "0"
    assert_same(outcome(desk, job.out, job.err, port), theirs)


def test_record_writes_the_same_error_file_and_the_launchers_own_gets_a_copy(desk, peers):
    desk.write(
        "fail.py",
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: 1 / 0)()
        """,
    )
    env, argv = {"TORCHELASTIC_ERROR_FILE": "own.json"}, ["--log-dir", "logs", "fail.py"]

    def errors():
        paths = [*desk.folder.glob("logs/*/attempt_0/0/error.json"), desk.folder / "own.json"]
        found = [json.loads(path.read_text())["message"] for path in paths]
        for path in paths:
            path.unlink()
        return [{**error, "extraInfo": list(error["extraInfo"])} for error in found]

    assert peers.run("torchrun", argv, desk.folder, desk.env | env)[0] == 1
    theirs = errors()
    assert "ZeroDivisionError" in desk.run("torchrun", *argv, env=env, code=1).verdict
    assert errors() == theirs and len(theirs) == 2


def test_a_static_job_of_uneven_nodes_with_roles_is_laid_out_as_by_the_real_torchrun(desk):
    desk.write("probe.py", PROBE)

    def run(*launcher):
        port = free_port()
        meet = f"--nnodes 2 --master-port {port}"
        nodes = [f"{meet} --node-rank 1 --nproc-per-node 2 --role actor", f"{meet} --node-rank 0 --role critic"]
        env = {"TMPDIR": str(desk.folder)}
        for job in [desk.spawn(*launcher, *node.split(), "probe.py", env=env) for node in nodes]:
            job.wait(0)
        return outcome(desk, "", "", port)

    theirs = run(BIN / "torchrun")
    assert_same(run(BIN / "muster", "torchrun"), theirs)
    assert theirs["rank 2 ROLE_RANK"] == "1"


@pytest.mark.parametrize("peer", ["torchrun", "deepspeed"])
def test_every_option_of_the_installed_peer_is_ours_too_under_each_of_its_prefixes(peers, peer):
    parser, _, _ = (torchrun_options if peer == "torchrun" else deepspeed).parse(["x.py"])
    theirs = peers.options[peer]
    assert {flag: parser.action(flag).nargs != 0 for flag in theirs.keys() & parser.their_options} == theirs
    for flag in theirs:
        for prefix in (flag[:end] for end in range(3, len(flag))):
            # torch 2.14 has a second option that begins with --log-.
            if sum(other.startswith(prefix) for other in theirs) == 1 and prefix not in ("--log-", "--log_"):
                assert parser.action(prefix) is parser.action(flag), prefix
