"""The part that runs in every Python process of a job, by way of site/sitecustomize.py.

That interpreter need not have muster, and must not seem to have imported anything. So this package is loaded by path,
and imports only what Python has loaded before `site` runs. It borrows forkserver/hooks.py.

    start      sets the process up
    view       the files as the job is to see them
    finders    has imports look for modules there
    reading    has Python read source text from there
    writing    notices which sources the job writes
"""
