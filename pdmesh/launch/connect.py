"""The connection from an operator's command to a daemon's control port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import Unauthorized
from pdmesh.launch.secret import candidate_secrets
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS, DaemonAddress
from pdmesh.mesh.protocol.messages import STATUS, NodeStatus, StatusRequest


class DaemonConnection(NamedTuple):
    """An open connection to a daemon, with the secrets that the daemon accepted."""

    endpoint: Endpoint
    peer: Peer
    secrets: tuple[str, ...]

    @property
    def is_router(self) -> bool:
        """A node beside an engine has no pool either, but it names a model."""
        return not (self.peer.hello.layouts or self.peer.hello.model_id)

    async def nodes(self) -> list[NodeStatus]:
        return await self.peer.call(STATUS, StatusRequest(), REPLY_SECONDS)


@asynccontextmanager
async def connect_to_daemon(target: DaemonAddress, config: Config) -> AsyncIterator[DaemonConnection]:
    """Connect with the secret in `config`, or else with one that this user's `pdmesh up` made."""
    refusals = {}
    for secrets in candidate_secrets(config, int(str(target).rpartition(":")[2])):
        async with Endpoint(secret=secrets, silence_seconds=config.transfer.silence_seconds) as endpoint:
            try:
                peer = await target.connect(endpoint)
            except Unauthorized as error:
                refusals[secrets] = error
                continue
            yield DaemonConnection(endpoint, peer, secrets)
            return
    # If the user gave no secret, report the attempt without one, not one that was only guessed.
    raise refusals.get(()) or refusals[secrets]
