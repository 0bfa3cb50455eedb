from muster.doctor import report
from muster.extensions.checks import Finding


def test_nodes_of_much_the_same_bandwidth_share_a_line_and_a_slow_one_stands_out():
    def summary(*speeds):
        nodes = {f"gpu{n}": [Finding("all_reduce", "ok", "8 GPUs", "", speed)] for n, speed in enumerate(speeds)}
        return report.render(report.summarize(nodes))

    assert "all_reduce  8 GPUs at 452 to 471 GB/s" in summary(471.2, 452.4) and "differ" not in summary(471.2, 452.4)
    lines = summary(471.2, 452.4, 21.0, 460.0).splitlines()
    assert lines[0].endswith("gpu[0-1,3]: 8 GPUs at 452 to 471 GB/s") and lines[1].endswith("gpu2: 8 GPUs at 21 GB/s")
    assert "The nodes differ in: all_reduce." in lines
