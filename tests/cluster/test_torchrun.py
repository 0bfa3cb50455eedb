"""What `muster torchrun` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

from peers import PLACE, PROBE, seen


def test_a_bare_nnodes_is_node_0_on_this_host_as_it_is_for_torchrun(desk, cluster):
    desk.write("place.py", PLACE)
    lines = ("--nnodes 2 place.py", "--nnodes 1:2 --node-rank 1 place.py")
    jobs = [desk.start("torchrun", *line.split(), on=cluster["node1"]) for line in lines]
    assert [(r["RANK"], r["MASTER_PORT"]) for job in jobs for r in job.wait(0).reports] == [
        ("0", "29500"),
        ("1", "29500"),
    ]


def test_with_hosts_one_command_starts_every_node(desk, cluster):
    desk.write("probe.py", PROBE)
    job = desk.run(
        *["torchrun", "--hosts", "node[2-3]", "--nproc-per-node", "2", "-t", "1", "probe.py"], on=cluster["node1"]
    )
    assert [rank["host"] for rank in seen(desk)] == ["node2", "node2", "node3", "node3"]
    assert "[default1]:said 3 apple" in job.lines
