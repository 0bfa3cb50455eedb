"""When a job hangs or dies, muster says why."""

import json

from harness import until
from programs import STRAGGLER


def test_stacks_fold_across_hosts_name_the_odd_rank_and_disturb_nothing(desk, cluster):
    on = cluster["node1"]
    job = desk.start("run", "--hosts", "node[2-3]:2", desk.write("s.py", STRAGGLER), 600, on=on).wait_for("reading")
    expected = "ranks 0-1,3 wait in barrier; rank 2 on node3 is in read_next_shard"
    until(lambda: desk.run("stacks", on=on).out.splitlines()[-1] == expected, "all ranks in the barrier")
    stacks = json.loads(desk.run("stacks", "s", "--json", on=on).out)
    assert [frame.split(" in ")[1] for frame in stacks[2]["frames"]] == ["<module>", "read_next_shard"]
    desk.write("go", "")
    job.wait(0)
