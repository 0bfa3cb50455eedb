"""From a rank's end to the last lines: the kind, the diagnosis, and the words."""

import signal

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from muster.agent.failures import Deaths, classify
from muster.control import diagnosis
from muster.frontend.verdict import describe
from muster.protocol import messages as m
from muster.protocol.endings import Failure, FailureKind, RankState, Stack
from muster.system import cgroup
from muster.system.secrets import is_secret

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def raised(rank, summary):
    return classify(
        Failure(FailureKind.EXCEPTION, f"gpu{rank // 2}", rank, 1, summary, f"Traceback\n{summary}"), [], None
    )


def test_the_same_exception_on_many_ranks_is_shown_once_and_consequences_take_one_line():
    failures = [raised(rank, GLOO) for rank in (0, 1)] + [
        raised(rank, f"KeyError: 'shard {rank}'") for rank in (5, 2, 3, 4)
    ]
    outcome = diagnosis.of_failures(failures)
    assert outcome.code == 1
    assert describe(outcome).splitlines() == [
        "rank 5 on gpu2 failed, with the same error as ranks 2-4 on gpu[1-2]:",
        "  Traceback",
        "  KeyError: 'shard 5'",
        "As a consequence, ranks 0-1 on gpu0 failed in a collective.",
    ]


def test_no_wording_of_a_ranks_own_changes_how_it_is_reported():
    verdict = describe(diagnosis.of_failures([raised(0, "muster: not one of ours")]))
    assert verdict.startswith("rank 0 on gpu0 failed:")


def test_the_outcome_of_a_huge_job_is_as_small_as_that_of_a_small_one():
    outcome = diagnosis.of_failures([raised(7, "ValueError"), *(raised(rank, GLOO) for rank in range(8, 2048))])
    assert len(m.encode(m.JobEnded(outcome))) < 1500
    assert "ranks 8-2047 on gpu[4-1023] failed in a collective" in describe(outcome)


def test_out_of_memory_is_named_on_the_cgroups_evidence(tmp_path, monkeypatch):
    """The cgroup's files are faked, since a test may not rearrange the machine's own."""
    for name, text in {"events": "oom 0\noom_kill 2\n", "max": str(2 << 30), "peak": str(2 << 30)}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    (membership := tmp_path / "membership").write_text("0::/as/the/host/sees/it")
    monkeypatch.setattr(cgroup, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroup, "MEMBERSHIP", membership)
    deaths = Deaths()
    assert deaths.examine(-signal.SIGKILL, 1 << 30)[0] is FailureKind.SIGNAL
    (tmp_path / "memory.events").write_text("oom 1\noom_kill 3\n")
    kind, evidence = deaths.examine(-signal.SIGKILL, 1 << 30)
    assert kind is FailureKind.OUT_OF_MEMORY
    assert "out of memory: the job's limit is 2.0 GiB, the rank's peak was 1.0 GiB" in evidence


OF_RANKS = [FailureKind(name) for name in ("exception", "exit", "signal", "peer_gone", "peer_timeout", "node_lost")]
FAILURES = st.builds(
    Failure,
    st.sampled_from(OF_RANKS),
    st.just("a"),
    st.integers(0, 3),
    st.sampled_from([1, 42, -9]),
    st.text(max_size=5),
)
STACKS = st.builds(
    Stack,
    st.just("a"),
    st.integers(0, 3),
    st.sampled_from(RankState),
    st.lists(st.sampled_from(["t.py:1 in f", "torch/distributed/c.py:2 in barrier"])),
)


@given(st.lists(FAILURES, min_size=1), st.lists(STACKS))
def test_any_ending_has_a_code_and_words_and_survives_the_channel(failures, stacks):
    for outcome in (diagnosis.of_failures(failures, stacks), *([diagnosis.of_hang(5, stacks)] if stacks else [])):
        outcome.other_nodes = [diagnosis.of_failures(failures)]
        assert m.decode(m.encode(m.JobEnded(outcome))).outcome == outcome
        assert 0 < outcome.code < 256
        assert describe(outcome)


def test_the_reference_has_every_kind_of_failure():
    text = (ROOT / "docs/reference.md").read_text()
    assert [kind for kind in FailureKind if f"`{kind.value}`" not in text] == []


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("HF_TOKEN", "hf_abcdefghij", True),
        ("API_TOKENS", "abcdefgh,ijklmnop", True),
        ("MUSTER_TOKEN", "1234567890", True),
        ("db_password", "12345678", True),
        ("TOKENS_PER_STEP", "16777216", False),
        ("MAX_TOKENS", "10_000_000", False),
        ("TOKEN_BUDGET", "1.5000e12", False),
        ("FLOPS_PER_TOKEN", "42000000000", False),
        ("EOS_TOKEN", "<|endoftext|>", False),
        ("TOKENIZER_NAME", "distilgpt2", False),
    ],
)
def test_a_count_or_a_marker_of_text_tokens_is_no_secret(name, value, expected):
    assert is_secret(name, value) is expected
