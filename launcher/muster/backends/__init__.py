"""Where a job runs and how its agents are started there: one module for each backend."""
