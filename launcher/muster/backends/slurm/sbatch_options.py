"""sbatch's options, as far as `muster submit` must know them."""

import re
from collections.abc import Sequence

from muster.errors import MusterError

# Those that take the next word as their value. The others take none, or one only after "=".
_SHORT_WITH_VALUE = "aAbBcCdDeFGiJLmMnNopqStwx"
_WITH_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint container
    container-id container-image container-mounts container-name container-workdir core-spec cores-per-socket cpu-freq
    cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input
    job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus
    network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode
    output partition power prefer priority qos reservation segment signal sockets-per-node switches tasks-per-node
    thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey
""".split()  # noqa: SIM905
_SWITCHES = """
    contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue oom-kill-step overcommit
    oversubscribe parsable propagate reboot requeue resv-ports spread-job stepmgr test-only use-min-nodes verbose x11
""".split()  # noqa: SIM905
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def takes_value(option: str, rest: Sequence[str]) -> bool:
    """Whether the first of the words that follow is the option's value, and not the script."""
    if not option.startswith("--"):
        return len(option) == 2 and option[1] in _SHORT_WITH_VALUE
    name = option[2:]
    if "=" in name or name in _SWITCHES or not rest or rest[0].startswith("-") or rest[0].endswith(".py"):
        return name in _WITH_VALUE
    if any(known.startswith(name) for known in _WITH_VALUE) or "--" in rest:
        return True
    if any(known.startswith(name) for known in _SWITCHES):
        return False
    raise MusterError(
        f"cannot tell whether {rest[0]} is the value of {option}, which muster does not know, or what to run. "
        f"Write {option}={rest[0]}, or put -- before the script."
    )


def with_slurm_times(options: Sequence[str]) -> list[str]:
    """`--time 2h` as sbatch wants it. What it understands already, such as a number of minutes, stays."""
    converted = []
    for before, word in zip(["", *options], options, strict=False):
        if before in ("-t", "--time", "--time-min"):
            word = _slurm_time(word)
        elif flag := re.match(r"--time(?:-min)?=|-t(?=.)", word):
            word = flag[0] + _slurm_time(word[flag.end() :])
        converted.append(word)
    return converted


def value_of(names: Sequence[str], options: Sequence[str]) -> str | None:
    """The last that is given, which is the one that counts."""
    found = None
    for before, word in zip(["", *options], options, strict=False):
        flag, equals, value = word.partition("=")
        if before in names:
            found = word
        elif equals and flag in names:
            found = value
        elif word[:2] in names and word[2:]:  # as in -N2
            found = word[2:]
    return found


def _slurm_time(text: str) -> str:
    if not re.fullmatch(r"(?:\d+(?:\.\d+)?[dhms])+", text.lower()):
        return text
    seconds = round(sum(float(count) * _UNITS[unit] for count, unit in re.findall(r"([\d.]+)([dhms])", text.lower())))
    return f"{seconds // 86400}-{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
