"""What `muster torchrun` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import os

from hypothesis import given
from hypothesis import strategies as st

from muster.agent.logs import Route
from muster.cli.dialects import torchrun_options
from muster.errors import MusterError
from muster.forkserver.scratch import memory_file


@given(st.lists(st.sampled_from(["--", "-m", "--nproc", "--n", "-h", "--dry-run"]) | st.text(), max_size=5))
def test_whatever_follows_the_script_is_the_scripts(arguments):
    _, given, command = torchrun_options.parse(["--nproc", "2", "--", "x.py", *arguments])
    assert (command, given.nproc_per_node, given.module) == (["x.py", *arguments], 2, None)


@given(st.lists(st.sampled_from(["-r", "--n", "--nnodes", "--tee=", "--rdzv-c", "-mt", "--"]) | st.text("-=:,1a ")))
def test_any_command_line_is_read_or_refused_in_words(words):
    try:
        assert torchrun_options.parse(words)[2]
    except MusterError as error:
        assert str(error).endswith((".", "?"))


@given(st.lists(st.text("ab \n"), max_size=8))
def test_a_teed_line_is_prefixed_and_sifted_whole_however_it_arrives(pieces):
    with open(memory_file("matches"), "rb") as matches:
        route = Route(prefix=b"[0]:", needles=(b"ab",), matches=os.dup(matches.fileno()))
        shown = b"".join(route.write(piece.encode()) for piece in pieces if piece)
        route.close()
        matches.seek(0)
        lines = "".join(pieces).encode().splitlines()
        assert shown.splitlines() == [b"[0]:" + line for line in lines]
        assert matches.read().splitlines() == [b"[0]:" + line for line in lines if b"ab" in line]


def test_output_that_a_full_disk_will_not_take_is_shown_instead():
    route = Route(os.open("/dev/full", os.O_WRONLY), shown=False)
    assert route.write(b"one\n").endswith(b"No space left on device. The rest is shown here.\none\n")
    assert route.write(b"two\n") == b"two\n"
