"""Runs a JobSpec: chooses the way, and puts a front together with an agent or a driver."""
