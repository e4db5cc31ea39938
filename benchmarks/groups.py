"""Three groups against one pool, for the same bytes in the same memory."""

import dataclasses

import pdmesh
from benchmarks.transfer.contenders import Pdmesh
from benchmarks.transfer.pair import LLAMA, Case, Contender, race
from pdmesh.bench.link.workload import TransferRequest

ROUNDS = 9
TARGET = 0.9
GROUPS = {"first": range(16), "second": range(16, 26), "third": range(26, 32)}  # of LLAMA's layers
CASES = [LLAMA, Case("Llama-3-8B, 256 tokens", LLAMA.layout, blocks=16, repeats=5)]


class Grouped(Pdmesh):
    """The pool's layers in three groups, each with the request's whole block list."""

    async def prepare(self, pool: pdmesh.KVPool) -> None:
        await super().prepare(
            {
                name: pdmesh.KVPool.wrap(
                    dataclasses.replace(pool.layout, layers=len(layers)), [pool.layer(at) for at in layers]
                )
                for name, layers in GROUPS.items()
            }
        )

    async def give(self, requests: list[TransferRequest]) -> None:
        (request,) = requests
        lease = await self.connector.offer(dict.fromkeys(GROUPS, request.blocks))
        self.pipe.send(lease.manifest.to_bytes())
        await lease.wait()

    async def take(self, requests: list[TransferRequest]) -> None:
        (request,) = requests
        await self.connector.load(
            pdmesh.Manifest.from_bytes(self.pipe.recv()), dict.fromkeys(GROUPS, request.into)
        )


def main() -> None:
    for transport in ("tcp", "shm"):
        options = {"transport": transport}
        results = race(
            [Contender("one", Pdmesh, options), Contender("three", Grouped, options)], CASES, ROUNDS
        )
        for case in CASES:
            one, three = (case.nbytes / results[name][case.name].seconds / 1e9 for name in ("one", "three"))
            print(
                f"{transport}, {case.name}: one pool {one:.2f} GB/s, three groups {three:.2f}, "
                f"ratio {three / one:.2f} (target {TARGET})"
            )


if __name__ == "__main__":
    main()
