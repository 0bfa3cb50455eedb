"""`muster torchrun` and `muster deepspeed`: each reads that launcher's arguments into a JobSpec."""
