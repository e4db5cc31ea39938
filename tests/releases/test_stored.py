"""What a release stored opens whole."""

import asyncio
import contextlib
import shutil

import pytest

from tests.releases import HERE, RELEASES, snapshot, stored
from tests.releases.surface.commands import served_config


@pytest.fixture(params=RELEASES)
def folder(request):
    return HERE / request.param


async def check_every_block_is_hit(engine, folder, tier, settings):
    """A hit needs the same model identity, hashes, names and format, and the same answer the same bytes."""
    async with stored.cache_node(engine, folder, settings) as node:
        answers, counts = await stored.answers(node), (await stored.tier_counts(node))[tier]
    assert (counts["hits"], counts["errors"]) == (len(stored.SALTS) * stored.BLOCKS, 0)
    for answer, released in zip(answers, snapshot.load(folder / "answers.json")[engine], strict=True):
        assert answer["cached_tokens"] == stored.BLOCKS * stored.BLOCK_SIZE
        assert answer["token_ids"] == released["token_ids"]
        assert answer["logprobs"] == pytest.approx(released["logprobs"], abs=1e-4)


def store_records(folder):
    return {key.encode(): bytes.fromhex(value) for key, value in snapshot.load(folder / "store.json").items()}


@contextlib.asynccontextmanager
async def read_only_store(records):
    """Just enough of Redis's protocol to serve these records, for machines that have no Redis."""

    async def serve(reader, writer):
        async def word():
            length = int((await reader.readline())[1:])
            return (await reader.readexactly(length + 2))[:-2]

        null = b"$-1\r\n"
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while line := await reader.readline():
                command, *keys = [await word() for _ in range(int(line[1:]))]
                if command == b"HELLO":
                    null = b"_\r\n"
                    writer.write(b"%1\r\n+proto\r\n:3\r\n")
                elif command == b"MGET":
                    values = [b"$%d\r\n%b\r\n" % (len(v), v) if v else null for v in map(records.get, keys)]
                    writer.write(b"*%d\r\n%b" % (len(values), b"".join(values)))
                else:
                    writer.write(b":1\r\n" if command == b"EXPIRE" else b"+OK\r\n")

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("engine", stored.ENGINES)
async def test_a_releases_disk_cache_is_hit(folder, engine, tmp_path):
    disk = shutil.copytree(folder / "disk", tmp_path / "disk")
    await check_every_block_is_hit(engine, folder, "disk", {"cache.disk_path": str(disk)})


async def test_a_releases_store_keys_and_records_are_hit(folder):
    async with read_only_store(store_records(folder)) as url:
        await check_every_block_is_hit("sim", folder, "store", {"cache.store_url": url})


@pytest.mark.system
@pytest.mark.parametrize("engine", stored.ENGINES)
async def test_a_releases_records_are_hit_in_a_real_store(folder, engine, tmp_path):
    async with stored.redis_server(tmp_path) as (url, store):
        store.mset(store_records(folder))
        await check_every_block_is_hit(engine, folder, "store", {"cache.store_url": url})


def test_a_releases_profile_gives_the_same_costs(folder):
    released, today = snapshot.load(folder / "plan.json"), stored.planned(folder)
    assert released["assumed"].items() <= today["assumed"].items()
    for latency in ("ttft_ms", "gap_ms"):
        assert {name: today[latency][name] for name in released[latency]} == pytest.approx(released[latency])


def test_a_releases_config_files_mean_the_same(folder):
    released = snapshot.load(folder / "configs.json")
    assert released
    for name, settings in released.items():
        today = served_config("--config", folder / "configs" / name)
        assert today, f"{name} is refused"
        assert {key: today.get(key, "gone") for key in settings} == settings, name
