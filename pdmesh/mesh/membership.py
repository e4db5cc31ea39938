"""Who is in the mesh: a router's list of nodes, and a node's effort to stay on it."""

import asyncio
import itertools
import logging
from dataclasses import dataclass

from msgspec import Struct

from pdmesh.address import Address
from pdmesh.control.endpoint import Endpoint
from pdmesh.control.messages import Method
from pdmesh.errors import Error, Unavailable
from pdmesh.mesh.messages import Model, Name, NodeStatus
from pdmesh.mesh.target import ASK_SECONDS, Target

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.05, 1.0


class Registration(Struct, frozen=True):
    node: NodeStatus
    address: Name  # the control address to dial
    model: Model


REGISTER: Method[Registration, None] = Method("register", Registration, None)


@dataclass(eq=False)
class Member:
    address: Address
    node: NodeStatus  # as it registered
    model: Model
    running: int = 0  # of this router's requests
    turn: int = 0  # when it was last chosen


class Members:
    """The nodes, by control address, and the choice among them. It does no I/O."""

    def __init__(self) -> None:
        self._members: dict[Address, Member] = {}
        self._turns = itertools.count(1)

    def all(self) -> list[Member]:
        return list(self._members.values())

    def add(self, member: Member) -> None:
        """A node that restarted takes the place of its former self."""
        self._members[member.address] = member

    def remove(self, member: Member) -> bool:
        if present := self._members.get(member.address) is member:
            del self._members[member.address]
        return present

    def check_ready(self) -> None:
        if all(member.node.role == "prefill" for member in self._members.values()):
            raise Unavailable("no node of role decode or both has joined this router")

    def place(self) -> tuple[Member, Member | None]:
        """The node to answer a request, and the one to compute its prompt, if that is another."""
        self.check_ready()
        decode = self._choose([member for member in self.all() if member.node.role != "prefill"])
        prefills = [member for member in self.all() if member.node.role == "prefill"]
        return decode, self._choose(prefills) if prefills and decode.node.role == "decode" else None

    def _choose(self, members: list[Member]) -> Member:
        member = min(members, key=lambda member: (member.running, member.turn))
        member.turn = next(self._turns)
        return member


async def stay_registered(endpoint: Endpoint, router: Target, registration: Registration) -> None:
    """Register, and do so again whenever the connection ends. Only cancellation stops this."""
    pause, complaint = FIRST_RETRY_SECONDS, None
    while True:
        try:
            peer = await router.connect(endpoint)
            await peer.call(REGISTER, registration, ASK_SECONDS)
        except Error as error:
            if complaint != (complaint := str(error)):
                log.warning("cannot join the router at %s, and will keep trying: %r", router, complaint)
            pause = min(2 * pause, LAST_RETRY_SECONDS)
        else:
            log.info("joined the router at %s", router)
            await asyncio.shield(peer.ended)
            pause, complaint = FIRST_RETRY_SECONDS, None
        await asyncio.sleep(pause)
