"""Saving on Slurm's own signals."""

import re

import pytest
from harness import Batch, until
from saving_programs import SAVES_ON_TERM

LIGHTNING = """
import os, sys, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def on_train_start(self):
        print(f"from step {self.global_step};")
        self.trainer.should_stop = "SLURM_RESTART_COUNT" in os.environ
    def training_step(self, batch):
        if self.global_step == 3:
            print("up", self.global_rank)
        return self.layer(batch).sum()
    def on_train_batch_end(self, *_):
        self.trainer.strategy.barrier()
        time.sleep(1 if self.global_step > 3 else 0)  # the signal finds all ranks at the same point
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False, enable_model_summary=False)
trainer = lightning.Trainer(devices=2, accelerator="cpu", strategy="ddp", max_epochs=10**6, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))
"""


@pytest.fixture
def login(slurm_cluster):
    yield (host := slurm_cluster["node1"])
    host.sh("squeue -ho %A | xargs -r scancel")


@pytest.mark.parametrize(
    ("line", "scancel"),
    [
        ("muster run --requeue-on USR1:TERM", "--signal=USR1"),
        pytest.param("exec muster run --cold --requeue-on USR1:TERM", "--batch --signal=USR1", marks=pytest.mark.slow),
        pytest.param("muster run", "", marks=pytest.mark.slow),
    ],
)
def test_ranks_with_dataloader_workers_save_on_one_term(desk, login, line, scancel):
    desk.write("job.py", SAVES_ON_TERM)
    job = Batch(desk, login, "-N2 --requeue --open-mode=append", f"{line} job.py fork").wait_for("up ", 2)
    login.sh(f"scancel {scancel} {job.id}")
    until(lambda: job.fact("JobState") == ("PENDING" if scancel else "CANCELLED"), lambda: job.log)
    assert re.findall("saved.*", job.log) == ["saved after TERM"] * 2 and "Traceback" not in job.log, job.log


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    ["muster run --nproc-per-node 2", "srun muster run", "muster run --nproc-per-node 2 --requeue-on USR1 --grace 20"],
)
def test_lightning_saves_requeues_once_and_resumes_on_usr1(desk, login, line):
    desk.write("lit.py", LIGHTNING)
    job = Batch(desk, login, "-N1 --ntasks-per-node=2 --requeue --open-mode=append", f"{line} lit.py").wait_for(
        "up ", 2
    )
    login.sh(f"scancel --signal=USR1 {job.id}")
    until(lambda: job.fact("JobState") == "PENDING", lambda: job.log)
    job.hurry()
    assert (job.wait().fact("JobState"), job.fact("Restarts")) == ("COMPLETED", "1"), job.log
    steps = list(map(int, re.findall(r"from step (\d+);", job.log)))
    assert steps[:2] == [0, 0] and steps[2] == steps[3] >= 3, job.log
    assert [path.name for path in desk.folder.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
