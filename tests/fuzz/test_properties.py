"""Seeded property tests of everything that a daemon reads from its control and data ports."""

import asyncio
import contextlib

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.fuzz import targets

NOISE = st.randoms(use_true_random=True).map(lambda random: random.randbytes(400))


def holds(check, examples):
    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(NOISE)
    def run(data):
        check(data)

    run()


@contextlib.contextmanager
def running(target):
    """The target, and a function that runs one of its checks."""
    with asyncio.Runner() as runner:
        manager = target.running()
        started = runner.run(manager.__aenter__())
        try:
            yield started, runner.run
        finally:
            runner.run(manager.__aexit__(None, None, None))


@pytest.fixture(scope="module")
def mesh():
    with running(targets.Mesh) as started:
        yield started


def test_the_methods_of_the_connector_and_of_the_mesh_are_all_found():
    assert {"link", "release", "generate", "prefill", "lend", "heartbeat", "events"} <= set(targets.METHODS)


def test_any_request_gets_a_reply_or_a_typed_error(mesh):
    target, run = mesh
    for name in targets.METHODS:
        holds(
            lambda data, name=name: run(target.call(data, name)),
            60 if name in ("generate", "prefill") else 10,
        )


def test_a_daemon_serves_on_after_any_frames(mesh):
    target, run = mesh
    holds(lambda data: run(target.frames(data)), 80)


def test_any_reply_or_ticket_decodes_or_is_a_protocol_error():
    holds(targets.replies, 300)


def test_the_data_port_serves_exactly_what_is_leased_and_ready():
    with running(targets.DataPort) as (target, run):
        holds(lambda data: run(target.requests(data)), 100)
        holds(lambda data: run(target.admission(data)), 30)
