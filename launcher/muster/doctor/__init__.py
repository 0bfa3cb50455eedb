"""`muster doctor`: the checks that run on each node, and their folded report."""

# In the order of the report. Each is a method of checks.Checks.
CHECKS = (
    *("python", "torch", "deepspeed", "devices", "shm", "limits", "space", "addresses", "all_reduce"),
    *("ninja", "compiler", "python_h", "nvcc", "cudnn", "nccl", "mpi4py"),
)
