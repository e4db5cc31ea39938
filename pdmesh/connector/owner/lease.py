"""The public handle on an offer."""

import asyncio
import contextlib
from concurrent.futures import Future
from typing import Any

import msgspec

from pdmesh.connector.arguments import BlockLists, block_lists, check_group, checked_attachment
from pdmesh.connector.block_list import BlockArray
from pdmesh.connector.future import check_may_block, on_loop
from pdmesh.connector.manifest import Manifest, StoredGroup, fields_for, with_tuples
from pdmesh.connector.owner.lease_table import Outcome
from pdmesh.connector.owner.offer import Offer
from pdmesh.data.device import After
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
        """The description to send to the readers. That of a growing lease stays valid as it grows."""
        return with_tuples(manifest_of(self))

    @property
    def outcome(self) -> Outcome | None:
        """What `wait` would return, or None while the blocks are still held."""
        return self._offer.freed.outcome

    @property
    def arrived(self) -> int:
        """How many readers have come to it, with a hold or a load."""
        return len(self._offer.record.arrived)

    @property
    def confirmed(self) -> int:
        """How many readers have read it, and had that confirmed."""
        return len(self._offer.record.confirmed)

    @property
    def declined(self) -> int:
        """How many readers have given it up: by `release`, or by a load that failed or was cancelled."""
        return len(self._offer.record.declined)

    def mark_ready(
        self,
        layers: int | None = None,
        blocks: int | None = None,
        *,
        group: str | None = None,
        after: After = "stream",
    ) -> None:
        """Say that the first `layers` layers of the first `blocks` blocks are written; by default, all.

        Without a `group` it applies to every group, as far as that has so many layers and blocks.
        Marks add up, and do nothing once the lease has ended. With `staging="sync"` a mark waits for its
        copy, except on the event loop.

        On a GPU it takes effect after the kernels that the calling thread's stream has queued. Give `after`
        an event to follow that instead, or None if the kernels that write the blocks have ended.
        """
        groups = self._offer.groups
        if group is not None:
            check_group(group, self._offer.context.pools)
            groups = {group: groups[group]}
        sizes = {name: (each.layout.layers, len(each.blocks)) for name, each in groups.items()}
        layers = _count("layers", layers, max(size[0] for size in sizes.values()))
        blocks = _count("blocks", blocks, max(size[1] for size in sizes.values()))
        marks = {name: (min(layers, size[0]), min(blocks, size[1])) for name, size in sizes.items()}
        self._await_copy(self._offer.mark_ready(marks, after=after))

    def extend(self, blocks: BlockLists) -> None:
        """Add blocks to the end of a growing lease. Readers wait for them until they are marked ready."""
        self._offer.extend(block_lists("blocks", blocks, self._offer.context.pools))

    def attach(self, attachment: bytes) -> None:
        """Give a growing lease its attachment, of up to 1 MiB, which readers get as `Loaded.attachment`."""
        self._offer.attach(checked_attachment(attachment))

    def seal(self, *, after: After = "stream") -> None:
        """Say that a growing lease is whole, and mark all of it ready. No load of it ends before this.

        `after` is as in `mark_ready`.
        """
        self._await_copy(self._offer.seal(after))

    def renew(self) -> None:
        """Keep it open for `lease_seconds` from now, as a reader would. An ended lease stays ended."""
        record, loop = self._offer.record, self._offer.loop

        def renew() -> None:
            record.deadline = max(record.deadline, loop.time() + self._manifest.seconds)

        with contextlib.suppress(RuntimeError):  # the loop is closed, and the lease ended before it
            loop.call_soon_threadsafe(renew)

    def cancel(self) -> None:
        """Revoke the lease: every load that is not yet confirmed fails."""
        if on_loop(self._offer.loop):
            self._offer.revoke()
        else:
            with contextlib.suppress(RuntimeError):  # the loop is closed, and the lease ended before it
                self._offer.loop.call_soon_threadsafe(self._offer.revoke)

    async def wait(self) -> Outcome:
        """Wait until the blocks are yours again: "released", "expired" or "cancelled"."""
        return await self._offer.freed.wait()

    def wait_sync(self, timeout: float | None = None) -> Outcome:
        """`wait`, from any thread but the connector's."""
        check_may_block(self._offer.loop, "wait_sync")
        if outcome := self._offer.freed.wait_sync(timeout):
            return outcome
        raise Timeout(f"the lease is still open after {timeout} s")

    async def wait_for_reader(self) -> bool:
        """Return True once a reader has arrived, or False if the lease ends first."""
        return await asyncio.wrap_future(self._offer.first_reader())

    def wait_for_reader_sync(self, timeout: float | None = None) -> bool:
        """`wait_for_reader`, from any thread but the connector's."""
        check_may_block(self._offer.loop, "wait_for_reader_sync")
        try:
            return self._offer.first_reader().result(timeout)
        except TimeoutError:
            raise Timeout(f"no reader has arrived after {timeout} s") from None

    def _await_copy(self, copy: Future[None] | None) -> None:
        if copy and self._offer.context.wait_for_copies and not on_loop(self._offer.loop):
            copy.result()


def manifest_of(lease: Lease) -> Manifest:
    """The lease's manifest as of now, with its block lists left as arrays."""
    offer = lease._offer
    ready = offer.complete  # before the blocks are read, since another thread may extend them
    named = manifest_fields(offer) if offer.growing else {}
    return msgspec.structs.replace(lease._manifest, ready=ready, **named)


def manifest_fields(offer: Offer) -> dict[str, Any]:
    """The fields of a Manifest that name the offer's blocks so far."""
    return fields_for(
        [StoredGroup(name, each.layout, BlockArray(each.blocks)) for name, each in offer.groups.items()]
    )


def _count(name: str, given: int | None, most: int) -> int:
    if given is None:
        return most
    if given not in range(most + 1):
        raise InvalidRequest(f"{name}={given!r}, but the lease has {most} {name}")
    return int(given)
