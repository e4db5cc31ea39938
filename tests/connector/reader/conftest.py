import collections

import pytest

from pdmesh.connector.reader import lease_pump
from pdmesh.control.peer import Peer


@pytest.fixture
def calls(monkeypatch):
    """The calls that are made, by method. A load that takes its time would add renewals."""
    made, open_call = collections.Counter(), Peer.open
    monkeypatch.setattr(lease_pump, "FIRST_RENEWAL_SECONDS", 600)
    monkeypatch.setattr(
        Peer,
        "open",
        lambda peer, method, *rest: (made.update([method.name]), open_call(peer, method, *rest))[1],
    )
    return made
