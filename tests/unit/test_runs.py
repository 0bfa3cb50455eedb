"""Which records make one run, and what a record keeps of attempts."""

import json

import pytest

from muster.backends.slurm.queue import SlurmQueue
from muster.cli.commands import ps, show
from muster.job.launch import Launch
from muster.job.spec import JobSpec, LauncherOptions, NodeRange, Program, Resources
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, Outcome, Reason
from muster.records import requeues, runs, store
from muster.records.recorder import Recorder
from muster.schedulers.base import Ticket
from muster.system.secrets import Redactor


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def write(*starts):
    """Each is `ID JOB REQUEUES NAME ARGUMENT CODE [CLUSTER]`, an hour after the one before."""
    for at, start in enumerate(starts):
        job_id, job, count, name, argument, code, cluster = f"{start} here".split()[:7]
        ticket = Ticket("Slurm", job, cluster, requeues=int(count))._asdict()
        facts = {"format": 2, "id": job_id, "name": name, "command": [argument], "code": int(code), "ticket": ticket}
        with open(f"{store.make_folder(job_id)}/job.json", "w") as file:
            json.dump(facts | {"started": at * 3600}, file)


@pytest.mark.parametrize(
    ("starts", "expected"),
    [
        (["a 7 -1 t x 1", "b 7 0 t x 1", "c 7 1 t x 1", "d 7 3 t x 0"], "abcd"),
        (["a 7 0 t x 1", "b 8 1 t x 0"], "a b"),  # only the name is the same
        (["a 7 0 t x 1", "b 7 1 t x 1", "c 7 0 t x 1", "d 7 1 t x 0"], "ab cd"),  # the id is given out again
        (["a 7 0 t x 1", "b 7 1 t x 0 there"], "a b"),
        (["a 7 0 t one 0", "b 7 0 t two 1", "c 7 1 t one 0", "d 7 1 t two 0"], "ac bd"),
        (["a 7 0 t one 0", "b 7 0 t new 1", "c 7 1 t resume 0"], "a bc"),
        (["a 7 -1 t x 1", "b 7_0 0 t x 1", "c 7_1 0 t x 0", "d 7_0 1 t x 0"], "a abd ac"),
    ],
)
def test_the_starts_of_one_command_in_one_job_are_a_run(starts, expected):
    write(*starts)
    assert " ".join("".join(record.id for record in run.records) for run in runs.all_runs()) == expected


def test_requeues_for_a_node_count_and_so_do_those_without_a_record():
    write("a 7 0 t x 1", "b 7 1 t x 138", "c 7 3 t x 143", "d 8 2 t x 138")
    requeues.note("a", requeues.Cause.NODE)
    requeues.note("b", requeues.Cause.SIGNAL)
    assert requeues.spent_on_nodes(Ticket("Slurm", "7", requeues=4)) == 2


def test_attempts_keep_their_step_and_cause_though_node_0_is_lost_and_numbers_begin_again(capsys):
    recorder = Recorder(Launch(JobSpec(Program(["t.py"]), name="t")), None, Redactor())
    silent = Outcome.of(Reason.NODE_LOST, Failure(FailureKind.NODE_SILENT, "a"))
    hung = Outcome(Reason.HUNG, 124, seconds=600)
    recorder.attempt_started(m.AttemptStarted(0, "a:1", [m.PlannedNode("a", [0], {})]), {})
    recorder.step(120)
    recorder.restarting(silent, "lost a")
    recorder.attempt_started(m.AttemptStarted(0, "b:1", [m.PlannedNode("b", [0], {})]), {})
    recorder.attempt_ended(m.AttemptEnded(0, hung, [], step=250), "it hung")
    recorder.finish(hung, "it hung")
    (run,) = runs.all_runs()
    assert [(each["number"], each["step"], each["cause"]) for each in run.attempts()] == [
        (0, 120, "lost a"),
        (1, 250, "it hung"),
    ]
    assert run.time_lost()["hangs"] == 630
    show.main([])
    assert "to step 120\n  lost a\nattempt 1: " in capsys.readouterr().out
    ps.main([])
    assert "STEP" in (table := capsys.readouterr().out) and " 250 " in table


@pytest.mark.parametrize(
    ("resources", "sbatch", "wanted", "unwanted"),
    [
        (Resources(nnodes=NodeRange(4, 4), spares=1), [], "--nodes=5-5 --no-kill --open-mode=append", ""),
        (Resources(nnodes=NodeRange(4, 4), nproc_per_node=2), ["-olog"], "--ntasks-per-node=1", "--open-mode=append"),
        (Resources(nproc_per_node=2), ["-N2-3", "-o", "%j.log"], "--open-mode=append", "--ntasks-per-node=1"),
    ],
)
def test_submit_asks_for_what_a_job_needs_to_outlive_a_node(resources, sbatch, wanted, unwanted):
    spec = JobSpec(Program(["t.py"]), resources=resources, launcher=LauncherOptions(sbatch=sbatch))
    command = SlurmQueue(spec, ["muster"], []).plan["command"]
    assert set(wanted.split()) <= set(command) and unwanted not in command
