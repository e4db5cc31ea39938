"""A hold: the renewal of leases whose load has yet to begin."""

import asyncio
import functools
import logging
import math
from collections.abc import Awaitable, Callable

from pdmesh.backoff import Backoff
from pdmesh.connector.reader.rank_load import RankLoad
from pdmesh.connector.reader.roster import Roster
from pdmesh.errors import Error, Overloaded, Timeout, Unavailable
from pdmesh.tasks import run_all

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.05
MAX_RETRY_SECONDS = 2.0


async def hold(roster: Roster) -> None:
    """Renew the leases that look to this reader, until cancelled or until none is left to renew."""
    if not await _persist(lambda: roster.meet(check_links=False)) or not (neighbours := roster.to_hold()):
        return
    first, *rest = neighbours

    async def hold_first() -> None:
        """Its offer tells how all were made. Owners that count their readers await every one of them."""
        if await _persist(lambda: first.find(None)):
            await _hold_all([first] if first.by_rank else [rank for rank in roster.ranks if rank not in rest])

    await run_all([hold_first(), _hold_all(rest)])


async def _hold_all(ranks: list[RankLoad]) -> None:
    await run_all([_persist(functools.partial(_hold_one, rank)) for rank in ranks])


async def _hold_one(rank: RankLoad) -> None:
    await rank.find(None)
    await rank.renew(math.inf)


async def _persist(work: Callable[[], Awaitable[None]]) -> bool:
    """Run `work`, again while an owner is out of reach. After any other error, the load will meet it too."""
    backoff = Backoff(FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)
    while True:
        try:
            await work()
        except (Unavailable, Timeout, Overloaded):
            await asyncio.sleep(backoff.next())
        except Error as error:
            log.debug("a hold has ended: %s", error)
            return False
        else:
            return True
