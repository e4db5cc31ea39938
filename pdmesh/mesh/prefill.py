"""The prefill role: compute a prompt for a decode node, and lend it the blocks."""

from collections.abc import AsyncGenerator

from msgspec import Struct

from pdmesh.connector.connector import Connector, endpoint_of
from pdmesh.connector.manifest import Manifest
from pdmesh.control.messages import Method
from pdmesh.control.server import Session
from pdmesh.engine.engine import Engine
from pdmesh.request import Sampling, Token, TokenId
from pdmesh.tasks import to_the_end


class Prefill(Struct, frozen=True):
    prompt: list[TokenId]
    sampling: Sampling

    @property
    def needs_kv(self) -> bool:
        return self.sampling.max_tokens != 1


class Offer(Struct, frozen=True, tag="offer"):
    manifest: Manifest


class First(Struct, frozen=True, tag="first"):
    tokens: list[Token]  # one for each choice


PREFILL: Method[Prefill, Offer | First] = Method("prefill", Prefill, Offer | First)


async def serve_prefill(
    engine: Engine, connector: Connector, session: Session, request: Prefill
) -> AsyncGenerator[Offer | First, None]:
    """The call lasts as long as its lease, and a caller that cancels, leaves or times out revokes it."""
    endpoint_of(connector).hello.check_kv(session.hello)
    async with engine.submit(request.prompt, request.sampling, prefill_only=True) as job:
        blocks = await job.reserve()
        if not request.needs_kv:
            yield First(await job.prefill())
            return
        lease = await connector.offer(blocks, ready=False)
        try:
            yield Offer(lease.manifest)
            yield First(await job.prefill(on_ready=lease.mark_ready))
            await lease.wait()
        finally:
            lease.cancel()
            await to_the_end(lease.wait())  # only then may the job free the blocks
