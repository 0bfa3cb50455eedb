"""Steps of 0.1 s for ever; rank SLOW takes 0.3 s."""

import itertools
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in itertools.count():
    time.sleep(0.3 if dist.get_rank() == int(os.environ["SLOW"]) else 0.1)
    dist.all_reduce(torch.ones(1))
    if step == 10:
        print("up")
