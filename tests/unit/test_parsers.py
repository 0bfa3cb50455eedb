"""Host lists, hostfiles, profiles and messages: the right value, or a clear refusal, whatever comes."""

import contextlib
import json

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from muster.cli import options, profile
from muster.cli.layers import Settings
from muster.cli.settings import make_spec
from muster.errors import MusterError
from muster.job import hosts
from muster.protocol import messages as m
from muster.protocol import transport
from muster.schedulers.slurm import expand_counts
from muster.words import fold


def test_a_host_list_keeps_its_order_and_its_widths():
    expected = "login gpu-a008 gpu-a009 gpu-a010 gpu-a02 r0n1 r0n2 r1n1 r1n2"
    assert hosts.expand("login,gpu-a[008-010,02],r[0-1]n[1-2]") == expected.split()
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


def test_hosts_take_users_slots_and_addresses():
    found = hosts.parse_hosts("me@b[1-2]:4, a a,10.0.0.1:2,[fd00::1]:3,me@fd00::2")
    assert [(host.target, host.slots) for host in found] == [
        *[("me@b1", 4), ("me@b2", 4), ("a", 2), ("10.0.0.1", 2), ("fd00::1", 3), ("me@fd00::2", None)]
    ]


@pytest.mark.parametrize(
    "text", ["", "a[", "a[2-1]", "a[x]", "-oProxyCommand=x", "a;b", "a:0", "a[1-999]b[1-999]", "$(id)"]
)
def test_a_bad_host_list_is_refused(text):
    with pytest.raises(MusterError):
        hosts.parse_hosts(text)


@given(st.lists(st.from_regex(r"[a-c]{1,2}[0-9]{0,3}", fullmatch=True), min_size=1, unique=True))
def test_folded_names_expand_to_the_same_names(names):
    assert sorted(hosts.expand(fold(names))) == sorted(names)


@given(st.text("ab01-,[]:@ =#\t\nslots", max_size=30) | st.text(max_size=30))
def test_any_text_is_hosts_or_a_refusal(tmp_path, text):
    (path := tmp_path / "hosts").write_text(text)
    for read, source in ((hosts.parse_hosts, text), (hosts.read_hostfile, str(path))):
        with contextlib.suppress(MusterError):
            assert all(host.name and host.name[0] != "-" and host.slots != 0 for host in read(source))


@pytest.mark.parametrize(
    "text",
    [
        "b slots=2\na slots=3\nc\n",
        "\ufeffb slots=2\r\n\r\na:3\r\nc",
        "# ours\n\tb\tSLOTS = 2  # two\n a\nc\na\nA\n",
        "b slots=2 max-slots=8\ra slots=3 rack 7\rc\r",
    ],
)
def test_a_hostfile_reads_the_same_however_it_was_saved(tmp_path, text):
    (path := tmp_path / "hosts").write_bytes(text.encode())
    assert [(host.name, host.slots) for host in hosts.read_hostfile(str(path))] == [("b", 2), ("a", 3), ("c", None)]


@pytest.mark.parametrize("line", ["a slots=2", "b 4", "b slot=4", "b:2 slots=3", "b slots=-1"])
def test_an_ambiguous_hostfile_line_is_named(tmp_path, line):
    (path := tmp_path / "hosts").write_text(f"a slots=1\n\n{line}\n")
    with pytest.raises(MusterError, match="line 3"):
        hosts.read_hostfile(str(path))


@pytest.mark.parametrize("name", ["slurm", "ray", "Perlmutter", "polaris"])
def test_the_shipped_profiles_load(name):
    profile.apply(name, settings := Settings())
    assert settings.sources and (ROOT / f"configs/{name.lower()}.toml").exists()


VALUES = st.recursive(st.booleans() | st.integers() | st.text("a1:,[-' =", max_size=6), st.lists, max_leaves=4)


@given(
    st.dictionaries(
        st.sampled_from([*options.OPTIONS, "env", "setup", "wrapper", "extension", "x"]), VALUES, max_size=3
    )
)
def test_any_profile_loads_or_is_refused(tmp_path, table):
    (path := tmp_path / "p.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
    try:
        profile.apply(str(path), settings := Settings())
        assert make_spec(settings, ["t.py"]).sources.keys() <= {*table, "hosts"}
    except MusterError as error:
        assert str(error).startswith(f"{path}, line ")


JSON = st.recursive(st.none() | st.booleans() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)


@given(
    st.sampled_from(["Join", "Failed", "Stacks", "StopJob", "StartRanks", "Signal", "Done", "Nope"]),
    st.dictionaries(st.sampled_from(["attempt", "failure", "stacks", "signal", "number", "outcome"]), JSON),
    st.binary(max_size=20),
)
def test_anything_on_a_channel_is_a_well_typed_message_or_an_error(kind, fields, junk):
    for line in (json.dumps([kind, fields]).encode(), junk, b"[" * 100_000):
        with contextlib.suppress(ValueError):
            message = m.decode(line)
            assert m.decode(m.encode(message)) == message and type(getattr(message, "number", 0)) is int


@given(st.lists(st.tuples(st.integers(0, 2), st.binary(max_size=2000))), st.integers(1, 5000), st.booleans())
def test_frames_survive_any_chunking_and_noise_between_them(frames, chunk, padded):
    way, heard, noise = transport.Transport("any", max_line=128, padded=padded), [], []
    stream = b"banner".join(
        [b"", *(transport.encode(node, transport.output_frame(node, 1, data), way) for node, data in frames)]
    )
    decoder = transport.Decoder(None, lambda rank, _, data: heard.append((rank, data)), noise.append)
    for at in range(0, len(stream), chunk):
        decoder.feed(stream[at : at + chunk])
    assert heard == frames and noise == ["banner"] * len(frames)
