"""The nodes that a router has lately lost. It does no I/O, and is given its clock."""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from pdmesh.mesh.protocol.messages import NodeStatus

MAX_LOST = 64
LOST_SECONDS = 900.0  # how long one stays listed


class LostNodes:
    """The latest losses, each with its time and its reason, until the node is back."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._losses: deque[tuple[float, NodeStatus]] = deque(maxlen=MAX_LOST)

    def add(self, node: NodeStatus, reason: str) -> None:
        self._losses.appendleft((self._clock(), replace(node, state="lost", reason=reason)))

    def came_back(self, node: NodeStatus) -> None:
        """Forget the loss at this address, or else one of this id. Several nodes may share an id."""
        at_address = [loss for loss in self._losses if loss[1].address == node.address]
        of_id = [loss for loss in self._losses if loss[1].id == node.id]
        if matches := at_address or of_id:
            self._losses.remove(matches[0])

    def listed(self) -> list[NodeStatus]:
        """The latest first."""
        now = self._clock()
        return [
            replace(node, seconds_ago=round(now - lost_at, 1))
            for lost_at, node in self._losses
            if now - lost_at < LOST_SECONDS
        ]
