"""Rank 2 never comes. Rank 0 writes down when the others will time out."""

import datetime
import os
import time
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=2))
dist.barrier()
if dist.get_rank() == 2:
    time.sleep(600)
if dist.get_rank() == 0:
    Path(os.environ["MOMENT"]).write_text(str(time.time() + 2))
dist.barrier(group)
