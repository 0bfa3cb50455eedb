"""`--ray-driver`: a program that drives Ray itself, and the cluster that may be brought up for it."""
