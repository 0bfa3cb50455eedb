"""Jobs whose command is typed on each node."""

from peers import PLACE, free_port


def test_the_wait_ends_when_the_user_said_it_should(desk):
    desk.write("place.py", PLACE)
    line = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}"
    job = desk.run(*line.split(), "--rdzv-conf", "join_timeout=1", "place.py", code=1)
    assert "gave up after 1 s of waiting for 1 more of 2 nodes" in job.verdict
