"""From a JobSpec to its end: `resolve` decides how the job is launched, and `run` carries that out."""
