from muster.doctor import CHECKS


def test_healthy_nodes_pass_every_check_and_each_result_is_said_once(site, cluster):
    job = site.run("doctor", "--hosts", "node[1-2]", "--env=TMPDIR=/tmp", on=cluster["node1"])
    *lines, _, total = job.out.splitlines()
    assert [line.split()[1] for line in lines if not line.startswith(" ")] == list(CHECKS)
    assert "gloo, 2 nodes" in job.out and "eth0 10.77.0.0/24" in job.out
    assert total.startswith("node[1-2]: 0 faults")


def test_a_node_that_differs_is_named_with_its_cure(site, own_cluster):
    own_cluster["node3"].sh("mount -n -o remount,size=64M /dev/shm")
    job = site.run("doctor", "--hosts", "node[1-3]", "--only", "shm,python", on=own_cluster["node1"], code=1)
    assert "node[1-2]: /dev/shm holds" in job.out and "node3: /dev/shm has 64 MiB free" in job.out
    assert "cure: sudo mount -o remount" in job.out and "The nodes differ in: shm." in job.out
