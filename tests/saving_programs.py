"""A script that saves on TERM, for the tests on one host and under Slurm."""

# Saves after it has taken more batches than the workers had ready.
SAVES_ON_TERM = """
import os, signal, subprocess, sys, time, torch

class Data(torch.utils.data.Dataset):
    def __len__(self): return 10**6
    def __getitem__(self, index):
        if index == 0:  # TERM still ends what a worker starts
            (program := subprocess.Popen(["sleep", "600"])).terminate()
            assert program.wait() == -signal.SIGTERM
        return index

def loader(context):
    next(batches := iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=context)))
    return batches

if __name__ == "__main__":
    loaders = [loader(context) for context in sys.argv[1:]]
    got = []
    signal.signal(signal.SIGTERM, lambda *_: got.append("TERM"))
    print("up", os.environ["RANK"])
    while not got:
        time.sleep(0.02)
    time.sleep(0.5)
    for batches in loaders:
        [next(batches) for _ in range(10)]
    print("saved after", *got)
    # Python now ends the workers with TERM, and waits for them.
"""
