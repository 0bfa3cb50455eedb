"""Frozen code: every attempt of a job runs the user's source as it was at the command.

At the command:

    command    freezes for `muster run` and `muster submit`
    earlier    finds what `muster submit`, or the start before a requeue, has frozen already
    roots      where the user's own source lies
    walk       collects it from there, within bounds
    pack       makes one string of bytes of it, which its digest names
    store      keeps packs, and notes on the commands that made them; `prune` removes them
    changes    notices that what cannot be frozen has changed: files among the arguments, installed packages
    git        the commit

On each node:

    node       holds the pack in memory for the job's processes, and makes sure that it is node 0's
    inside     runs in each of those processes, and has Python read from the pack
"""
