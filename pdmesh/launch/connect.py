"""An operator's command dialling a daemon's control port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from pdmesh.config import Config
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.peer import Peer
from pdmesh.errors import Unauthorized
from pdmesh.launch.secret import likely_secrets
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS, DaemonAddress
from pdmesh.mesh.protocol.messages import STATUS, NodeStatus, Nothing


class Dialled(NamedTuple):
    endpoint: Endpoint
    peer: Peer
    secrets: tuple[str, ...]  # those that it accepted

    @property
    def is_router(self) -> bool:
        return self.peer.hello.layout is None

    async def nodes(self) -> list[NodeStatus]:
        return await self.peer.call(STATUS, Nothing(), REPLY_SECONDS)


@asynccontextmanager
async def dialled(target: DaemonAddress, config: Config) -> AsyncIterator[Dialled]:
    """With the secret in `config`, or else with the one that this user's `pdmesh up` made for the daemon."""
    refusals = {}
    for secrets in likely_secrets(config, int(str(target).rpartition(":")[2])):
        async with Endpoint(secret=secrets, silence_seconds=config.transfer.silence_seconds) as endpoint:
            try:
                peer = await target.connect(endpoint)
            except Unauthorized as error:
                refusals[secrets] = error
                continue
            yield Dialled(endpoint, peer, secrets)
            return
    raise refusals.get(()) or refusals[secrets]  # never of a secret that the user did not give
