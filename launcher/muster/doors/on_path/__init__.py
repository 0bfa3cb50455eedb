"""`muster exec` puts this folder first on PATH and PYTHONPATH. Every node that has muster has it, now and later."""
