"""The fork server: imports torch once, then forks the ranks, and forks them again on a restart.

It runs in the job's interpreter, which need not have muster. So this package uses only the standard
library and relative imports, and is loaded by path (see boot.py).

A rank must behave as `python -u script.py` would. Two rules see to that: nothing is done twice, and no
rank uses a module that was imported under other settings than its own import would have seen.

    server     the loop: fork, signal, reap, sweep
    startup    what ran before the script: site, sitecustomize, profilers
    scan       reads the script to learn what to import ahead, with statements and packages
    preload    imports it, while the recorder writes down in a journal what each module reads and does
    fork       turns a fork into a rank, or execs one; rank then runs the script
    veil       hides every preloaded module until the rank imports it, and then checks and replays its entry
    discard    drops a module that fails the check, so that the rank imports it afresh
    probation  keeps a rank free of outside effects, and so able to exec, until it has torch, which cannot be dropped
"""
