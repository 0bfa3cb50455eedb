"""The fork server: imports torch once, then forks the ranks, and forks them again on a restart.

It runs in the job's interpreter, which need not have muster. So this package uses only the standard
library and relative imports, and is loaded by path (see boot.py).

    server   the loop: fork, signal, reap, sweep
    scan     reads the script to learn what may be imported ahead, with effects and packages
    preload  imports it, behind tripwires
    veil     hides it from a rank until the rank asks, then checks that nothing has changed, with patches
    rank     turns a fork into `python -u script.py`
"""
