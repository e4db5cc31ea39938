"""The two points at which a node lets failures and delays be injected. Only the sim engine injects any."""

from typing import Protocol


class Injector(Protocol):
    """A source of injected failures and delays. `NodeService` chooses one, and the roles call it."""

    def admit(self) -> None:
        """Called once for each request that a client or a router sends. It may raise an Error."""

    async def transfer(self, tokens: int) -> float:
        """Called for each hand-off of KV. It may wait, and returns for how many seconds it did."""


class NoInjection:
    """The injector of a real engine."""

    def admit(self) -> None:
        pass

    async def transfer(self, tokens: int) -> float:
        return 0.0
