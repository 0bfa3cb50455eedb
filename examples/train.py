"""A small character-level language model, trained with plain PyTorch DDP. Nothing here knows of muster.

muster run --nproc-per-node 4 examples/train.py
"""

import argparse
import inspect
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 8


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=3e-3)
    args = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    # Any text will do, and every Python has this one.
    text = torch.tensor(list(inspect.getsource(argparse).encode()), device=device)
    windows = text.unfold(0, CONTEXT + 1, 1)[rank::world]
    layers = [nn.Embedding(256, 16), nn.Flatten(), nn.Linear(CONTEXT * 16, 128), nn.GELU(), nn.Linear(128, 256)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step in range(args.steps + 1):
        batch = windows[torch.randint(len(windows), (64,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step:4d}  loss {total.item() / world:.3f}  ({world} ranks)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
