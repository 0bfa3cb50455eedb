"""Presses Tab in each real shell."""

import subprocess

import pytest
from harness import need_programs, until

SHELLS = {
    "bash": ("bash --norc", 'eval "$(muster completion bash)"'),
    "zsh": ("zsh -f", 'eval "$(muster completion zsh)"'),
    "fish": ("fish --no-config --private", "set fish_autosuggestion_enabled 0; muster completion fish | source"),
}
LINES = {
    "sta": "stacks",
    "run --hang": "run --hang-timeout",
    "run --backend sl": "run --backend slurm",
    "run --profile perl": "run --profile perlmutter",
    "run --cold tra": "run --cold train.py",
    "logs nig": "logs nightly",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_options_values_jobs_and_files(desk, shell):
    need_programs("tmux", shell)
    desk.run("run", "--name", "nightly", desk.write("train.py", ""))
    start, set_up = SHELLS[shell]

    def tmux(*arguments):
        env = desk.env | {"HOME": str(desk.folder), "SHELL": "/bin/sh"}
        return subprocess.check_output(["tmux", "-S", ".tmux", *arguments], cwd=desk.folder, env=env, text=True)

    def wait_for(text):
        until(lambda: text in tmux("capture-pane", "-p"), lambda: f"{text!r} in\n{tmux('capture-pane', '-p')}", 30)

    tmux("new-session", "-d", "-x", "200", f"exec {start}")
    try:
        tmux("send-keys", f"{set_up}; echo set''up", "Enter")
        wait_for("setup")
        for typed, completed in LINES.items():
            tmux("send-keys", "C-u", f"muster {typed}", "Tab")
            wait_for(f"muster {completed}")
    finally:
        tmux("kill-server")


def test_what_follows_the_script_is_not_taken_for_musters(desk):
    assert desk.run("completion", "--", "run", "--l").lines == [
        "--label",
        "--launcher-args",
        "--live-code",
        "--log-dir",
    ]
    assert desk.run("completion", "--", "run", "train.py", "--l").out == ""
