"""The public handle on an offer."""

import asyncio
import contextlib

import msgspec

from pdmesh.connector.future import check_may_block, on_loop
from pdmesh.connector.manifest import Manifest
from pdmesh.connector.owner.lease_table import Outcome
from pdmesh.connector.owner.offer import Offer
from pdmesh.errors import InvalidRequest, Timeout


class Lease:
    """An owner's handle on blocks that it has offered, as `offer` returns it.

    Leave ready blocks untouched until `wait` returns. Any thread may use it.
    """

    def __init__(self, offer: Offer, manifest: Manifest) -> None:
        self._offer = offer
        self._manifest = manifest

    @property
    def manifest(self) -> Manifest:
        """The description to send to the readers."""
        return msgspec.structs.replace(self._manifest, ready=self._offer.complete)

    @property
    def outcome(self) -> Outcome | None:
        """What `wait` would return, or None while the blocks are still held."""
        return self._offer.freed.result() if self._offer.freed.done() else None

    def mark_ready(self, layers: int | None = None, blocks: int | None = None) -> None:
        """Say that the first `layers` layers of the first `blocks` blocks are written; by default, all.

        Marks add up, and do nothing once the lease has ended. On CUDA a mark takes effect after the kernels
        queued on the current stream. With `staging="sync"` it waits for the copy, except on the event loop.
        """
        context = self._offer.context
        copy = self._offer.mark_ready(
            _count("layers", layers, context.layout.layers), _count("blocks", blocks, len(self._offer.blocks))
        )
        if copy and context.wait_for_copies and not on_loop(self._offer.loop):
            copy.result()

    def cancel(self) -> None:
        """Revoke the lease: every load that is not yet confirmed fails."""
        if on_loop(self._offer.loop):
            self._offer.revoke()
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed, and the lease ended before it
                self._offer.loop.call_soon_threadsafe(self._offer.revoke)

    async def wait(self) -> Outcome:
        """Wait until the blocks are yours again: "released", "expired" or "cancelled"."""
        return self.outcome or await asyncio.wrap_future(self._offer.freed)

    def wait_sync(self, timeout: float | None = None) -> Outcome:
        """`wait`, from any thread but the connector's."""
        check_may_block(self._offer.loop, "wait_sync")
        try:
            return self._offer.freed.result(timeout)
        except TimeoutError:
            raise Timeout(f"the lease is still open after {timeout} s") from None


def _count(name: str, given: int | None, most: int) -> int:
    if given is None:
        return most
    if given not in range(most + 1):
        raise InvalidRequest(f"{name}={given!r}, but the lease has {most} {name}")
    return int(given)
