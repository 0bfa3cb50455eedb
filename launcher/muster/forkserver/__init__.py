"""The fork server: imports torch once, then forks the ranks, and forks them again on a restart.

It runs in the job's interpreter, which need not have muster. So this package uses only the standard
library and relative imports, and is loaded by path (see boot.py).

A rank must behave as `python -u script.py` would. Two rules see to that: nothing is done twice, and no
rank uses a module that was imported under other settings than its own import would have seen.

    server     the loop: fork, signal, reap, sweep
    startup    what runs before the script: site, sitecustomize, profilers
    pack       what earlier launches imported from a network file system (packed_imports, attributes)
    scan       reads the script to learn what to import ahead (statements, packages)
    preload    imports it, and rejects what no fork may inherit (traces)
    recorder   writes down in a journal what each module reads and does meanwhile (watchers, hooks)
    fork       turns a fork into a rank, or execs one; `rank` then runs the script
    adapters   change a rank's libraries as it imports them (store, workers, lightning; enter and path/ for others)
    inspector  answers the agent from inside a rank (flight_recorder, stacks), and gets pdb the terminal (debugger)
    veil       hides each preloaded module until the rank imports it, and then replays its entry (batch, renewals)
    checks     tell whether that entry holds for the rank (patches, search_path)
    discard    drops a module whose entry does not, so that the rank imports it afresh
    probation  keeps a rank able to exec until it has torch and numpy, which cannot be dropped
"""
