"""Launchers that sit on top of torch's, with and without muster in front."""

from measure import Bench


def accelerate(bench: Bench) -> None:
    # On CPUs, accelerate reaches torch's launcher only with --multi_gpu, and ranks use Gloo only with the variable.
    start = "export TYPED_AT=$(date +%s.%N) ACCELERATE_USE_CPU=1 HF_HUB_OFFLINE=1;"
    for ranks in (8, 2):
        launch = f"accelerate launch --multi_gpu --num_processes {ranks} trainer_step.py"
        lines = {
            "muster accelerate launch": f"{start} muster {launch}",
            "muster exec accelerate launch": f"{start} muster exec {launch}",
            "accelerate launch": f"{start} {launch}",
        }
        bench.race(f"{ranks} ranks, from accelerate launch to the first step of Trainer", lines)
