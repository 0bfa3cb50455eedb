import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.AdamW(model.parameters())
model(torch.rand(32, 256)).sum().backward()
optimizer.step()
dist.barrier()
if "TYPED_AT" in os.environ and dist.get_rank() == 0:
    print("seconds", time.time() - float(os.environ["TYPED_AT"]))
if "LINGER" in os.environ:
    print("up")
    time.sleep(600)
dist.destroy_process_group()
