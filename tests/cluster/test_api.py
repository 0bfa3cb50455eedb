"""muster.launch, muster.discover, and the installed package."""

from harness import until
from programs import python


def test_launch_returns_each_ranks_result_in_order_from_several_hosts(desk, cluster):
    desk.write("helper.py", "FACTOR = 10")
    script = """
    def train(base, *, size):
        import helper, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(base * helper.FACTOR))
        return dist.get_rank(), os.uname().nodename, total.item(), bytes(size)
    results = muster.launch(train, (2,), {"size": 3_000_000}, hosts=["node3:2", "node2"])
    print([(*result[:3], len(result[3])) for result in results])
    """
    expected = [(rank, host, 60, 3_000_000) for rank, host in enumerate(["node3", "node3", "node2"])]
    assert python(desk, script, on=cluster["node1"]).wait(0).out == f"{expected}\n"


def test_an_elastic_launch_that_shrinks_returns_the_results_of_its_last_attempt(desk, cluster):
    script = """
        import time
        def train():
            if (size := os.environ["WORLD_SIZE"]) == "3":
                if os.environ["RANK"] == "2":
                    open("up", "w")
                time.sleep(600)
            return size
        print(muster.launch(train, hosts="node[1-3]", nnodes="2:3"))
    """
    job = python(desk, script, on=cluster["node1"])
    until((desk.folder / "up").exists)
    (agent,) = (each for each in desk.processes(".remote") if cluster["node2"].holds(each))
    agent.kill()
    assert job.wait(0).out == "['2', '2']\n"
