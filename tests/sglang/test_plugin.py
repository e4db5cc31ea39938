"""The plugin in servers that choose it, and in those that do not."""

import enum
import sys

import pytest

from tests.sglang.servers import in_fork, until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]


def _load_plugins():
    from sglang.srt.disaggregation import utils
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    backends, members = utils.TransferBackend, list(utils.TransferBackend)
    load_plugins()
    assert utils.TransferBackend is backends
    assert list(backends) == members
    assert utils.get_kv_class(backends("fake"), utils.KVClassType.SENDER).__name__ == "FakeKVSender"
    assert backends("pdmesh") is backends("pdmesh")
    with pytest.raises(ValueError, match="not a valid"):
        backends("another")
    return sorted(name for name in sys.modules if name.startswith("pdmesh")), sorted(HookRegistry._patched)


def test_until_it_is_chosen_it_imports_almost_nothing_and_hooks_no_scheduler():
    modules, hooked = in_fork(_load_plugins)
    assert modules == [
        "pdmesh",
        "pdmesh.errors",
        "pdmesh.integrations",
        "pdmesh.integrations.sglang",
        "pdmesh.integrations.sglang.plugin",
    ]
    assert [name.rpartition(".")[2] for name in hooked] == ["_missing_", "get_kv_class"]


def _beside_another_backend():
    from sglang.srt.disaggregation import utils
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    members = {member.name: member.value for member in utils.TransferBackend} | {"OTHER": "other"}
    HookRegistry.register(
        f"{utils.__name__}.TransferBackend", enum.Enum("TransferBackend", members), HookType.REPLACE
    )
    load_plugins()
    sender = utils.get_kv_class(utils.TransferBackend("pdmesh"), utils.KVClassType.SENDER)
    return utils.TransferBackend("other").name, sender.__name__


def test_it_stands_beside_a_plugin_that_replaces_the_list_of_back_ends():
    assert in_fork(_beside_another_backend) == ("OTHER", "PdmeshSender")


def _compare_states():
    from sglang.srt.disaggregation import utils
    from sglang.srt.disaggregation.base import KVPoll

    from pdmesh.integrations.sglang.prefill import ABORTED, DECODE_LEFT
    from pdmesh.integrations.sglang.room import Poll

    theirs = {name.lower(): value for name, value in vars(KVPoll).items() if name[0].isupper()}
    assert {state.name.replace("_", "").lower(): state for state in Poll} == theirs
    assert (ABORTED, DECODE_LEFT) == (utils.ABORT_REASON_REQUEST, utils.ABORT_REASON_DECODE)


def test_its_states_and_its_words_for_an_abort_are_sglangs():
    in_fork(_compare_states)


@pytest.mark.parametrize(
    ("mode", "flags", "variables", "cause"),
    [
        ("decode", ["--enable-pd-role-switch"], {}, "pdmesh cannot serve --enable-pd-role-switch"),
        ("prefill", [], {"PDMESH_SGLANG_LISTEN": "0.0.0.0"}, "give every server the same secret"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_start_up(fleet, model, mode, flags, variables, cause):
    server = fleet.server(model, mode, *flags, variables=variables)
    until(lambda: not server.is_alive() or server.is_up(), "the server to end", 600)
    assert not server.is_up()
    assert cause in server.log.read_text()
