"""The host VICTIM loses its launcher and its rank, once. Prints the seconds to the next attempt's first all_reduce."""

import os
import socket
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

death, victim = Path(os.environ["DEATH"]), os.environ["VICTIM"]
dist.init_process_group("gloo")
dist.all_reduce(has_died := torch.tensor(int(death.exists())))
if not has_died:
    time.sleep(8)  # until the spare has imported too
    if socket.gethostname() == victim or (victim == "rank" and dist.get_rank() == 1):
        death.write_text(str(time.time()))
        launchers = [each for each in psutil.Process().parents() if "python" in each.exe()]
        for process in [*(launchers[-1:] if victim != "rank" else []), psutil.Process()]:
            process.kill()
    dist.barrier()
elif dist.get_rank() == 0:
    print("seconds", time.time() - float(death.read_text()))
dist.barrier()
dist.destroy_process_group()
