"""A router's list of nodes: who has joined, who can be given work, and who can be paired. It does no I/O."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pdmesh.address import Address
from pdmesh.config.schema import RoutingConfig
from pdmesh.control.messages import Hello
from pdmesh.control.peer import Peer
from pdmesh.errors import Mismatch, ProtocolError, Unavailable
from pdmesh.layout import KVLayout, check_equal
from pdmesh.mesh.protocol.membership import Heartbeat
from pdmesh.mesh.protocol.messages import Model, NodeStatus
from pdmesh.mesh.router.placement import Placement
from pdmesh.text.tokenizer import Tokenizer

MISSED_BEATS = 4  # after so many, a node gets no new work
JOIN_SECONDS = 5.0  # how long a running node may need to find a router again
MAX_REFUSED = 8  # listed for one node


class Identity(NamedTuple):
    """What decides a prompt's tokens and hashes."""

    model_id: str
    layout: KVLayout
    tokenizer: str

    def continues(self, other: "Identity") -> bool:
        """Whether a stream that began there can go on here."""
        ours, theirs = ((each.model_id, each.layout.dtype, each.tokenizer) for each in (self, other))
        return ours == theirs


class Capabilities(NamedTuple):
    """What else decides whether two nodes can exchange KV."""

    versions: tuple[int, int]
    transports: tuple[str, ...]

    def meets(self, other: "Capabilities") -> bool:
        (oldest, newest), (their_oldest, their_newest) = self.versions, other.versions
        shared = set(self.transports) & set(other.transports)
        return bool(shared) and max(oldest, their_oldest) <= min(newest, their_newest)


@dataclass(eq=False)
class ModelGroup:
    """The nodes of one identity. A mesh has one, or two during an upgrade."""

    identity: Identity
    placement: "Placement[Member]"
    names: Counter[str] = field(default_factory=Counter)  # of the model
    max_length: int = 0
    tokenizer: Tokenizer | None = None  # without it, nodes are sent text
    turn: int = 0  # when it was last chosen


@dataclass(eq=False)
class Member:
    address: Address
    hello: Hello
    kind: Capabilities
    cohort: ModelGroup
    model: Model
    heartbeat: Heartbeat  # the latest
    peer: Peer | None = None  # the router's own connection to it
    trouble: str | None = None  # why there is none, once that has been tried

    @property
    def node(self) -> NodeStatus:
        return self.heartbeat.report.node


class Registry:
    """Nodes are known by their epoch, so one that restarted is never taken for its former self."""

    def __init__(self, routing: RoutingConfig) -> None:
        self.now = 0.0  # its owner advances it
        self.hope = JOIN_SECONDS  # until when a node that can answer is worth waiting for
        self._routing = routing
        self._members: dict[str, Member] = {}
        self._cohorts: dict[Identity, ModelGroup] = {}
        self._turns = itertools.count(1)
        self._models: list[Model] | None = None  # kept, since every HTTP request asks

    def __iter__(self) -> Iterator[Member]:
        return iter(self._members.values())

    def get(self, epoch: str) -> Member | None:
        return self._members.get(epoch)

    def cohorts(self) -> list[ModelGroup]:
        return list(self._cohorts.values())

    def models(self) -> list[Model]:
        """Of the nodes that answer. Of those with one name, the longest."""
        if self._models is None:
            answering = (member.model for member in self if member.node.role != "prefill")
            by_length = sorted(answering, key=lambda model: model.max_length)
            self._models = list({model.name: model for model in by_length}.values())
        return self._models

    def add(self, hello: Hello, heartbeat: Heartbeat) -> Member:
        """It gets no work until it has been `reached`."""
        node, model = heartbeat.report.node, heartbeat.report.model
        if hello.layout is None or node.address is None:
            raise ProtocolError("only a node that holds KV and has an address can join")
        address = Address.parse(node.address)
        identity = Identity(hello.model_id, hello.layout, heartbeat.tokenizer)
        if identity not in self._cohorts:
            size = hello.layout.block_size
            self._cohorts[identity] = ModelGroup(
                identity, Placement(self._routing, size, can_pair=Capabilities.meets)
            )
        cohort = self._cohorts[identity]
        cohort.names[model.name] += 1
        cohort.max_length = max(cohort.max_length, model.max_length)
        kind = Capabilities(
            hello.versions, tuple(sorted(name for name, why in hello.transports.items() if not why))
        )
        member = self._members[hello.epoch] = Member(address, hello, kind, cohort, model, heartbeat)
        # The last token needs no KV.
        longest = min(model.max_length, (heartbeat.report.pool_tokens or model.max_length) + 1)
        cohort.placement.add(member, node.role, kind=kind, max_length=longest)
        self._models = None
        self.heard(member, heartbeat)
        return member

    def remove(self, member: Member) -> None:
        cohort = self._members.pop(member.hello.epoch).cohort
        cohort.placement.remove(member)
        self._models = None
        cohort.names -= Counter([member.model.name])
        if not cohort.placement:
            del self._cohorts[cohort.identity]

    def heard(self, member: Member, heartbeat: Heartbeat) -> None:
        if heartbeat.report.node.role != member.node.role:
            self._models = None
        member.heartbeat = heartbeat
        until = self.now + MISSED_BEATS * heartbeat.seconds
        member.cohort.placement.report(member, heartbeat.report.load, routers=heartbeat.routers, until=until)
        self._admit(member)

    def reached(self, member: Member, peer: Peer) -> None:
        member.peer, member.trouble = peer, None
        self._admit(member)

    def lost(self, member: Member, trouble: str) -> None:
        member.peer, member.trouble = None, trouble
        self._admit(member)

    def _admit(self, member: Member) -> None:
        ready = member.node.state == "ready"
        member.cohort.placement.set_role(member, member.node.role if ready and member.peer else None)
        if ready and not member.trouble and member.node.role != "prefill":
            self.hope = max(self.hope, self.now + JOIN_SECONDS)

    def choose(self, cohorts: list[ModelGroup], avoid: Collection[Member] = ()) -> ModelGroup | None:
        """The least loaded of those that have a node to answer."""
        loads = {cohort: cohort.placement.mean_load(self.now, avoid) for cohort in cohorts}
        able = {cohort: (load, cohort.turn) for cohort, load in loads.items() if load is not None}
        if cohort := min(able, key=able.__getitem__, default=None):
            cohort.turn = next(self._turns)
        return cohort

    def can_answer(self) -> bool:
        return any(cohort.placement.mean_load(self.now) is not None for cohort in self._cohorts.values())

    def shortage(self) -> Unavailable:
        """The error for a request that no node can take."""
        member = next((member for member in self if member.node.role != "prefill"), None)
        if not member:
            return Unavailable("no node of role decode or both has joined this router")
        state = member.node.state
        why = f"cannot be reached: {member.trouble}" if member.trouble else f"is {state}"
        example = "" if state == "ready" and not member.trouble else f"; {member.node.id!r} {why}"
        return Unavailable(f"no node of role decode or both is ready for this model{example}")

    def refusals(self) -> dict[Member, dict[str, str]]:
        """For each prefill or decode node, some of the other role that it is not paired with, and why."""
        groups: defaultdict[str, defaultdict[object, list[Member]]] = defaultdict(lambda: defaultdict(list))
        for member in self:
            groups[member.node.role][member.cohort, member.kind].append(member)
        refusals: dict[Member, dict[str, str]] = {}
        for role, other_role in (("prefill", "decode"), ("decode", "prefill")):
            for alike in groups[role].values():
                refused = (
                    (other.node.id, why)
                    for others in groups[other_role].values()
                    if (why := _refusal(alike[0], others[0]))
                    for other in others
                )
                if listed := dict(itertools.islice(refused, MAX_REFUSED)):
                    refusals |= dict.fromkeys(alike, listed)
        return refusals


def _refusal(ours: Member, theirs: Member) -> str | None:
    if ours.cohort is theirs.cohort and ours.kind.meets(theirs.kind):
        return None
    try:
        ours.hello.version_with(theirs.hello)
        ours.hello.check_kv(theirs.hello)
        check_equal("layout", ours.hello.layout, theirs.hello.layout)
        check_equal("tokenizer", ours.cohort.identity.tokenizer, theirs.cohort.identity.tokenizer)
    except Mismatch as error:
        return error.message
    here, there = (", ".join(member.kind.transports) or "none" for member in (ours, theirs))
    return f"transports differ: {here} here, {there} at the peer"
