"""What a restart promises."""

import os
import re
import signal

import pytest
from harness import ROOT
from peers import PLACE, free_port


def test_the_example_ends_with_the_same_weights_after_losing_a_rank_to_sigkill(desk):
    line = ["run", "--nproc-per-node", 2, "--max-restarts", 1, ROOT / "examples/checkpoint.py", "--steps", 60]
    calm = desk.run(*line, "--checkpoint", "calm.pt")
    shaken = desk.run(*line, "--checkpoint", "shaken.pt", "--kill-at", 47)
    assert "killed by SIGKILL" in shaken.err and "resuming after step 40" in shaken.out
    weights = re.findall(r"weights \w+", calm.out)
    assert len(weights) == 1 and re.findall(r"weights \w+", shaken.out) == weights


def test_each_attempt_has_an_empty_store_even_on_a_fixed_port(desk):
    desk.write(
        "job.py",
        """
        import os, sys, torch.distributed as dist
        dist.init_process_group("gloo")
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store.add("visits", 1)
        dist.barrier()
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["MASTER_PORT"], store.add("visits", 0))
        dist.barrier()
        dist.destroy_process_group()
        sys.exit(os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "2")
        """,
    )
    job = desk.run(
        *f"torchrun --nproc-per-node 3 --max-restarts 2 --master-port {(port := free_port())} job.py".split()
    )
    ours = [line for line in job.lines if line[:1].isdigit()]  # in some versions Gloo prints too
    assert ours == [f"{count} {port} 3" for count in (0, 0, 0, 1, 1, 1, 2, 2, 2)]


def test_nodes_share_one_count_of_restarts_whichever_of_them_fails(desk):
    desk.write(
        "job.py",
        """
        import os, sys, time
        count, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        print(count)
        open(f"up{count}.{rank}", "w").close()
        while count % 2 != rank or not os.path.exists(f"up{count}.{1 - rank}"):
            time.sleep(0.02)
        sys.exit(5)
        """,
    )
    line = f"torchrun --nnodes 2 --max-restarts 2 --master-port {free_port()} --node-rank {{}} job.py"
    for job in [desk.start(*line.format(node).split()) for node in (0, 1)]:
        assert job.wait(5).lines == ["0", "1", "2"] and "Restarting (2 of 2)" in job.err


def test_the_old_ranks_and_their_children_are_gone_before_the_new_ones_start(desk):
    desk.write(
        "job.py",
        """
        import os, signal, subprocess, sys, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            print([pid for pid in open("pids").read().split() if os.path.exists(f"/proc/{pid}")])
        elif os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open("draft", "w") as file:
                print(os.getpid(), child.pid, file=file)
            os.rename("draft", "pids")
            time.sleep(600)
        else:
            while not os.path.exists("pids"):
                time.sleep(0.02)
            sys.exit(1)
        """,
    )
    assert desk.run(*["run", "--nproc-per-node", "2", "--max-restarts", "1", "--grace", "0.5", "job.py"]).lines == [
        "[]",
        "[]",
    ]


@pytest.mark.parametrize(("number", "node"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_nothing_restarts_after_an_outside_signal_to_any_node(desk, number, node):
    desk.write("place.py", PLACE)
    line = f"torchrun --nnodes 2 --max-restarts 5 --master-port {free_port()} --node-rank {{}} place.py never"
    jobs = [desk.start(*line.format(rank).split()) for rank in (0, 1)]
    for job in jobs:
        job.wait_for("RANK")
    jobs[node].signal(number)
    for job in jobs:
        assert len(job.wait(128 + number).reports) == 1 and "Restarting" not in job.err


@pytest.mark.parametrize("dialect", ["run", "torchrun", "deepspeed"])
def test_a_code_that_the_user_called_final_is_not_restarted(desk, dialect):
    desk.write(
        "job.py", "import os, sys\nprint(n := len(os.listdir('runs')))\nos.mkdir(f'runs/{n}')\nsys.exit(3 + n)\n"
    )
    (desk.folder / "runs").mkdir()
    job = desk.run(dialect, "--max-restarts", 9, "--no-restart-on", "4,42", "job.py", code=4, env={"LOCAL_SIZE": "1"})
    assert job.lines == ["0", "1"]


def test_under_live_code_a_restart_runs_the_script_and_its_modules_as_they_have_been_edited(desk):
    script = "import os, time\n{}\nimport numpy, own\nprint({}, own.WORD, os.getpid())\n"
    desk.write("job.py", script.format("", "'old'") + "time.sleep(600)\n")
    desk.write("own.py", "WORD = 'first'\n")
    job = desk.start("run", "--max-restarts", 1, "--live-code", "job.py").wait_for("old first")
    desk.write("job.py", script.format("os.environ['OMP_NUM_THREADS'] = '1'", "'new'"))
    desk.write("own.py", "WORD = 'and second'\n")
    os.kill(int(job.out.split()[-1]), signal.SIGKILL)
    assert "new and second" in job.wait(0).out


def test_a_node_of_a_fixed_size_job_that_dies_can_be_replaced_at_the_cost_of_a_restart(desk):
    desk.write("place.py", PLACE)
    line = f"torchrun --nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}"
    first = desk.start(*line.split(), "--rdzv-conf", "is_host=1", "place.py", "done")
    other = [*line.split(), "--rdzv-conf", "is_host=false", "place.py", "done"]
    desk.start(*other).wait_for("RANK").signal(signal.SIGKILL)
    first.wait_for("Restarting (1 of 1)")
    second = desk.start(*other).wait_for("RANK")
    desk.write("done", "")
    first.wait(0)
    assert [(r["RANK"], r["TORCHELASTIC_RESTART_COUNT"]) for r in second.wait(0).reports] == [("1", "1")]
