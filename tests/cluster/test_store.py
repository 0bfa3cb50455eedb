import pytest
from store_programs import EVERY_WAY


def test_the_store_on_rank_0s_host_serves_other_hosts_with_or_without_rank_0(desk, cluster):
    desk.write("job.py", EVERY_WAY)
    job = desk.run("run", "--hosts", "node3,node2", "--nproc-per-node", 1, "job.py", on=cluster["node1"])
    assert "rank 0 is gone 0" in job.out


@pytest.mark.slow
def test_the_store_is_on_rank_0s_node_where_the_coordinator_is_on_another(desk, cluster):
    desk.write("job.py", EVERY_WAY)
    line = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node2:29411 --rdzv-id 7 --node-rank"
    jobs = [
        desk.start(*line.split(), order, "job.py", on=cluster[host]) for order, host in enumerate(["node3", "node2"])
    ]
    assert ["rank 0 is gone 0" in job.wait(0).out for job in jobs] == [False, True]


@pytest.mark.slow
def test_the_store_serves_ranks_that_are_each_a_task(desk, mpi_cluster):
    desk.write("job.py", EVERY_WAY)
    line = "run --backend mpi --task-per-rank --hosts node2,node3 --nproc-per-node 2 job.py"
    assert desk.run(*line.split(), on=mpi_cluster["node1"]).out.count("rank 0 is gone 0") == 3
