"""Real Open MPI and MPICH. Other launchers, PBS and LSF cannot run here, so their variables are faked."""

import json
import os
import sys

import pytest


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("Intel(R) MPI Library for Linux* OS, Version 2021.15", "-hosts a,b -ppn 1 -genvall"),
        ("mpiexec version 1.2.12", "--hosts a,b --ppn 1 --cpu-bind none"),
    ],
)
def test_the_flavour_of_mpirun_is_recognised(desk, version, words):
    desk.write("bin/mpirun", f"#!/bin/sh\necho '{version}'")
    env = {"PATH": f"{desk.folder}/bin:{os.path.dirname(sys.executable)}"}
    plan = desk.run("run", "--backend", "mpi", "--hosts", "a,b", "--dry-run", "--json", desk.write("r.py", ""), env=env)
    assert words in json.loads(plan.out)["commands"][0]
