"""Runs a JobSpec: chooses the way, and puts a frontend together with an agent or a driver."""
