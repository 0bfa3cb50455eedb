"""Prints the seconds that 4,000 DDP steps take."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
start = time.perf_counter()
for _ in range(4000):
    model(torch.rand(1024, 256)).sum().backward()
if dist.get_rank() == 0:
    print("seconds", time.perf_counter() - start)
dist.destroy_process_group()
