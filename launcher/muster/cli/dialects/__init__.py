"""`muster torchrun`, `deepspeed`, `accelerate` and `python`: each reads that command's arguments into a JobSpec."""
