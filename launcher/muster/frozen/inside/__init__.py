"""The part that runs in every Python process of a job, by way of site/sitecustomize.py.

That interpreter need not have muster, and must not seem to have imported anything. So this package is loaded by path,
and imports only what Python has loaded before `site` runs.

    view       the files as the job is to see them
    finders    has imports look for modules there
    hooks      has Python read source text from there
"""
