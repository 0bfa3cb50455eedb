"""What `muster deepspeed` does beyond, or on purpose unlike, the real one. test_dialects.py has the rest."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import variables

from muster.cli.dialects import deepspeed, deepspeed_hosts
from muster.errors import MusterError
from muster.job.hosts import Host


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("\ufeff# why\r\n\r\n\texport\tA = 1 \r\n", "1"),
        ("A=8(x2)", "8(x2)"),
        ("A=two words; id & #not this", "two words; id &"),
        ("A=a#b=c", "a#b=c"),
        ("A= # nothing", ""),
        ("A=it's", "it's"),
        ('A="a # \\"b\\" $V" # c', 'a # "b" v'),
        ("A='$V `id` $(id)'", "$V `id` $(id)"),
        ('A=/x:"$V":${V}y:$UNSET', "/x:v:vy:"),
        ("A=pa$$word\\$V$1$", "pa$$word$V$1$"),
        ('A={"a": "\\"$V\\" # b"}', '{"a": "\\"v\\" # b"}'),
        ("A=$V\nB=2\nA=${A}x:$B", "vx:2"),
        ("A=^docker0,lo", "^docker0,lo"),
    ],
)
def test_a_variable_file_is_read_as_its_writer_meant_it(content, value):
    assert variables(content, V="v")["A"] == value


@pytest.mark.parametrize(
    "line",
    [
        "hunter2",
        "A='hunter2",
        'A=hunter2"',
        "A=hunter2$(id)",
        "A=${B:-hunter2}",
        "1=hunter2",
        "export A=hunter2; export B=2",
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_its_value_is_not_shown(line):
    with pytest.raises(MusterError, match="line 3: ") as raised:
        variables(f"OK=1\n\n{line}\n")
    assert "hunter2" not in str(raised.value)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n")))
def test_any_text_quoted_as_for_a_shell_arrives_as_it_is(text):
    assert variables(f"export A={shlex.quote(text)} # comment\r\n") == {"A": text}


@given(st.text("A=$ {}()'\"\\#`\n"))
def test_any_variable_file_is_read_or_refused_in_words(text):
    try:
        assert all(set(name) == {"A"} for name in variables(f"A={text}"))
    except MusterError as error:
        assert ", line " in str(error)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3)), min_size=1, max_size=11))
def test_include_and_exclude_split_the_slots_between_them_in_the_hostfiles_order(named):
    def chosen(option):
        given = deepspeed.parse([option, "@".join(f"{host}:{slot}" for host, slot in named), "x.py"])[1]
        hosts = deepspeed_hosts.select([Host(name, 4) for name in "cab"], given)
        return [(host.name, slot) for host in hosts for slot in host.devices]

    every = [(host, slot) for host in "cab" for slot in range(4)]
    assert chosen("-i") == [each for each in every if each in named]
    assert chosen("-e") == [each for each in every if each not in named]


@given(st.text("ab@:,01 -"))
def test_any_include_string_is_read_or_refused_in_words(text):
    try:
        assert deepspeed_hosts.select([Host("a", 2), Host("b")], deepspeed.parse([f"--include={text}", "x.py"])[1])
    except MusterError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(("launcher", "backend", "flavour"), [("SLURM", "slurm", None), ("impi", "mpi", "impi")])
def test_the_launchers_of_slurm_and_mpi_become_backends_and_pass_no_local_rank(
    tmp_path, monkeypatch, launcher, backend, flavour
):
    (tmp_path / "hosts").write_text("node1 slots=2\nnode2 slots=2\n")
    monkeypatch.setattr(deepspeed, "start", lambda spec, *_: spec)
    spec = deepspeed.main(["-H", str(tmp_path / "hosts"), "--launcher", launcher, "x.py"])
    assert (spec.resources.backend, spec.launcher.mpi_flavour, spec.dialect.local_rank_flag) == (backend, flavour, None)
