"""Chooses the nodes for a request, among those of one model and layout.

docs/operate/routing.md gives the rule.
It does no I/O and reads no clock, so a router and the planner drive the same object. Nodes are the rows of
one table, and a choice is a few operations on its columns. Every cost is in prompt tokens to compute.
"""

import itertools
import math
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from pdmesh.config.schema import RoutingConfig
from pdmesh.mesh.protocol.membership import NodeLoad
from pdmesh.mesh.protocol.messages import NodeRole
from pdmesh.mesh.router.prefix_index import Flags, PrefixIndex

MISS = 4.0  # a token that is not cached: it delays this request and those behind it, and evicts another
MOVE = 0.25  # a token whose KV is only read from another node
REQUEST = 256.0  # a request that a node is running
MIN_PEER_TOKENS = 128  # a shorter gain is not worth the round trips

Node = TypeVar("Node", bound=Hashable)

_ROW = np.dtype(
    [
        *((name, np.bool_) for name in ("answers", "splits", "prefills")),
        ("kind", np.intp),
        ("until", np.float64),  # when it stops being ready
        ("turn", np.float64),  # when it was last chosen
        ("max_length", np.float64),
        ("room", np.float64),  # free tokens at its last report, less those sent there since
        ("routers", np.float64),
        ("own", np.float64),  # the cost of what this object placed there, and has not seen end
        ("load", np.float64),  # the estimate of everyone's
    ],
    align=True,
)


@dataclass(eq=False)
class Choice(Generic[Node]):
    decode: Node
    prefill: Node | None = None  # None: `decode` computes the prompt
    spare_prefill: Node | None = None
    peer: Node | None = None  # it has a longer prefix than either of those two, and lends it
    cached_tokens: int = 0  # of the prompt, by the index
    # What it adds to nodes' loads: until the first token, and until the end.
    _charges: tuple[list[tuple["_Seat", float]], ...] = field(default_factory=lambda: ([], []), repr=False)


@dataclass(eq=False)
class _Seat:
    row: int
    taken: bool = True  # a row is used again when its node has left, and old charges must not follow it


class Placement(Generic[Node]):
    """A node is any hashable name. `can_pair` says whether nodes of two kinds can exchange KV."""

    def __init__(
        self,
        routing: RoutingConfig,
        block_size: int,
        *,
        can_pair: Callable[[Any, Any], bool] = lambda first, second: first == second,
        seed: int | None = None,
    ) -> None:
        self._routing = routing
        self._block_size = block_size
        self._can_pair = can_pair
        self._random = random.Random(seed)
        self._turns = itertools.count(1)
        self._index = PrefixIndex()
        self._table = np.zeros(0, _ROW)
        self._seats: dict[Node, _Seat] = {}
        self._nodes: dict[int, Node] = {}  # by row
        self._free_rows: list[int] = []
        self._kinds: list[Hashable] = []
        self._pairs = np.zeros((0, 0), np.bool_)  # by kind

    def __len__(self) -> int:
        return len(self._seats)

    def add(self, node: Node, role: NodeRole, *, kind: Hashable = None, max_length: float = math.inf) -> None:
        """It is ready and idle until a report says otherwise."""
        if kind not in self._kinds:
            self._kinds.append(kind)
            self._pairs = np.array([[self._can_pair(a, b) for b in self._kinds] for a in self._kinds])
        if not self._free_rows:
            self._free_rows.append(len(self._table))
            self._table = np.concatenate([self._table, np.zeros(1, _ROW)])
        row = self._free_rows.pop()
        self._seats[node], self._nodes[row] = _Seat(row), node
        turn = -self._random.random()  # so that routers do not go round in step
        self._table[row] = (0, 0, 0, self._kinds.index(kind), math.inf, turn, max_length, math.inf, 1, 0, 0)
        self.set_role(node, role)

    def set_role(self, node: Node, role: NodeRole | None) -> None:
        """With None it gets no new work, and is not asked to lend."""
        row = self._table[self._seats[node].row]
        row["answers"], row["splits"] = role in ("decode", "both"), role == "decode"
        row["prefills"] = role == "prefill"

    def remove(self, node: Node) -> None:
        self.forget(node)
        self.set_role(node, None)
        seat = self._seats.pop(node)
        seat.taken = False
        del self._nodes[seat.row]
        self._free_rows.append(seat.row)

    def report(self, node: Node, load: NodeLoad, *, routers: int = 1, until: float = math.inf) -> None:
        """A heartbeat. `routers` send the node work; without another report, it gets none after `until`."""
        row = self._table[self._seats[node].row]
        row["until"], row["routers"] = until, max(routers, 1)
        # Admission is in order of arrival, so blocks that are free while others wait are not for a newcomer.
        free = math.inf if load.free_blocks is None else 0 if load.waiting else load.free_blocks
        row["room"] = free * self._block_size
        row["load"] = max(row["own"], load.prompt_tokens + REQUEST * (load.running + load.waiting))

    def stored(self, node: Node, medium: str, hashes: Iterable[Hashable]) -> None:
        self._index.store(self._seats[node].row, medium, hashes)

    def removed(self, node: Node, medium: str, hashes: Iterable[Hashable]) -> None:
        self._index.evict(self._seats[node].row, medium, hashes)

    def forget(self, node: Node) -> None:
        """Drop all that is known of the node's cache."""
        self._index.forget(self._seats[node].row)

    def mean_load(self, now: float, avoid: Collection[Node] = ()) -> float | None:
        """Of the nodes that could answer a request, or None if there is none."""
        answering = self._ready(now, avoid) & self._table["answers"]
        count = np.count_nonzero(answering)
        return float(self._table["load"] @ answering / count) if count else None

    def place(
        self,
        tokens: int,
        hashes: Sequence[Hashable],
        now: float,
        avoid: Collection[Node] = (),
        answer: int = 1,
    ) -> Choice[Node] | None:
        """Choose for a prompt of `tokens`, whose full blocks have `hashes`. None if no node can answer.

        A node needs room for the prompt and `answer` more tokens.
        The choice counts as load until `first_token` and `finish` are told of it.
        """
        table, size = self._table, self._block_size
        ready = self._ready(now, avoid)
        answering = ready & table["answers"]
        if not answering.any():
            return None
        roomy = answering & (table["max_length"] >= tokens + answer)
        if roomy.any():  # else any node will say that the request is too long
            answering = roomy
        # A hit leaves a token to compute.
        hashes = hashes[: max(tokens - 1, 0) // size] if self._routing.policy == "cache_aware" else ()
        missing = tokens - size * self._index.depths(len(table), hashes)
        computing, reading = self._costs(missing)

        prefilling, cost = ready & table["prefills"] & (table["max_length"] > tokens), computing
        if prefilling.any():
            has_partner = np.asarray(self._pairs[:, table["kind"][prefilling]].any(axis=1))  # by kind
            helped = has_partner[table["kind"]] & table["splits"]
            helped &= missing >= self._routing.min_split_tokens
            cost = np.where(helped, reading + computing[prefilling].min(), computing)
        decode = worker = self._least(cost, answering)
        choice, have = Choice(self._nodes[decode]), self._index.depth(decode, hashes)
        self._take(decode, choice._charges[1])
        table["room"][decode] -= table["routers"][decode] * missing[decode]

        prefilling &= self._partners(decode)
        wants_help = table["splits"][decode] and tokens - size * have >= self._routing.min_split_tokens
        if wants_help and prefilling.any():
            worker = self._least(computing, prefilling)
            choice.prefill = self._nodes[worker]
            self._take(worker, choice._charges[0])
            have = max(have, self._index.depth(worker, hashes))  # a prefill node reads what its caller has
            prefilling[worker] = False
            if prefilling.any():
                choice.spare_prefill = self._nodes[self._least(computing, prefilling)]

        if size * (len(hashes) - have) >= MIN_PEER_TOKENS:
            working = ready & (table["answers"] | table["prefills"])
            depth, lenders = self._index.lenders(working & self._partners(worker), hashes)
            if size * (depth - have) >= MIN_PEER_TOKENS:
                choice.peer, have = self._nodes[self._least(table["load"], lenders)], depth
        choice.cached_tokens = size * have
        self._charge(worker, choice._charges[0], tokens - choice.cached_tokens)
        return choice

    def first_token(self, choice: Choice[Node]) -> None:
        """The prompt is computed. Saying so again changes nothing."""
        self._refund(choice._charges[0])

    def finish(self, choice: Choice[Node]) -> None:
        """The request has ended, in whatever way."""
        for charges in choice._charges:
            self._refund(charges)

    def _ready(self, now: float, avoid: Collection[Node]) -> Flags:
        ready: Flags = self._table["until"] > now
        for node in avoid:
            if seat := self._seats.get(node):
                ready[seat.row] = False
        return ready

    def _costs(self, missing: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """For each node, the cost if it computes the missing tokens, and if it reads their KV."""
        if self._routing.policy == "round_robin":
            return (free := np.zeros(len(missing))), free
        queue = self._table["load"] + MISS * np.maximum(missing - self._table["room"], 0)
        if self._routing.policy == "least_load":
            return queue, queue
        return queue + MISS * missing, queue + MOVE * missing

    def _partners(self, row: int) -> Flags:
        kinds = self._table["kind"]
        partners: Flags = self._pairs[kinds[row]][kinds]
        return partners

    def _least(self, cost: NDArray[np.float64], among: Flags) -> int:
        """Of equals, the one that was chosen longest ago."""
        cost = np.where(among, cost, math.inf)
        return int(np.where(cost == cost.min(), self._table["turn"], math.inf).argmin())

    def _take(self, row: int, charges: list[tuple[_Seat, float]]) -> None:
        self._table["turn"][row] = next(self._turns)
        self._charge(row, charges, REQUEST)

    def _charge(self, row: int, charges: list[tuple[_Seat, float]], cost: float) -> None:
        charges.append((self._seats[self._nodes[row]], cost))
        self._shift(row, cost)

    def _refund(self, charges: list[tuple[_Seat, float]]) -> None:
        while charges:
            seat, cost = charges.pop()
            if seat.taken:
                self._shift(seat.row, -cost)

    def _shift(self, index: int, cost: float) -> None:
        # Until the next report, every other router sees what this one does and is taken to act alike.
        # Else they would all fill the same idle node.
        row = self._table[index]
        row["own"] += cost
        row["load"] = max(row["own"], row["load"] + row["routers"] * cost)
