"""The store tier: a Valkey or Redis server that the whole mesh shares."""

import contextlib
import re
import time
import urllib.parse
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from pdmesh.backoff import Backoff
from pdmesh.cache.tiers import record
from pdmesh.cache.tiers.arena import Arena
from pdmesh.cache.tiers.tier import BlockMove, Tier, batches
from pdmesh.errors import ConfigError, Unavailable

PREFIX = f"pdmesh:kv:v{record.VERSION}:"
SOCKET_TIMEOUT = 1.0
FIRST_BACKOFF = 0.1
LONGEST_BACKOFF = 5.0
READ_BYTES = 1 << 20  # each read from the socket takes the GIL once


class StoreTier(Tier):
    """The tier in a Valkey or Redis server, with one expiring value for each block.

    It connects when first used. While the server is unreachable it backs off, and calls end at once.
    """

    name = "store"

    def __init__(self, arena: Arena, url: str, ttl_seconds: int) -> None:
        super().__init__()
        self._arena = arena
        self._ttl = ttl_seconds
        self._client = _client(url)
        self._password = self._client.connection_pool.connection_kwargs.get("password")
        self._written = 0
        self._backoff = Backoff(FIRST_BACKOFF, LONGEST_BACKOFF)
        self._retry_at = 0.0

    def write(self, moves: Sequence[BlockMove]) -> None:
        left = len(moves)
        try:
            if time.monotonic() < self._retry_at:
                return
            with self._with_backoff():
                renewals = self._client.pipeline(transaction=False)
                for move in moves:
                    renewals.expire(_store_key(move.hash), self._ttl)
                missing = [move for move, found in zip(moves, renewals.execute(), strict=True) if not found]
                left = len(missing)
                for batch in batches(len(missing), self._arena.block_bytes):
                    left -= self._set(missing[batch])
        finally:
            self.count("dropped", left)

    def read(self, hashes: Sequence[bytes]) -> Generator[list[BlockMove], None, None]:
        for batch in batches(len(hashes), self._arena.block_bytes):
            if time.monotonic() < self._retry_at:
                return
            wanted = hashes[batch]
            with self._with_backoff():
                values = self._client.mget([_store_key(key) for key in wanted])
            valid = []
            for key, value in zip(wanted, values, strict=True):
                if value is None or not self._verify(key, value):
                    break
                valid.append(memoryview(value)[record.HEADER_BYTES :])
            slots = self._arena.take(len(valid))
            for slot, pages in zip(slots, valid, strict=False):
                self._arena.view(slot)[:] = pages
            if slots:
                yield [self._loaded(key, slot) for key, slot in zip(wanted, slots, strict=False)]
            if len(slots) < len(wanted):
                return

    @property
    def blocks(self) -> int:
        """Those that this process has written. What the server still has, only the server knows."""
        return self._written

    def close(self) -> None:
        self._retry_at = float("inf")
        self._client.close()

    def _set(self, moves: Sequence[BlockMove]) -> int:
        writes = self._client.pipeline(transaction=False)
        for move in moves:
            pages = self._arena.view(move.slot)
            value = memoryview(record.header(move.hash, pages) + pages)  # redis-py sends a view uncopied
            # The server's default is to evict nothing, so a value without an expiry would stay for good.
            writes.set(_store_key(move.hash), value, ex=self._ttl, nx=True)
        replies = writes.execute(raise_on_error=False)  # redis-py's own error would quote the value
        self._written += replies.count(True)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return len(moves)

    def _verify(self, key: bytes, value: bytes) -> bool:
        """Whether `value` is this block's record. A damaged one is removed, or no save would replace it."""
        pages = memoryview(value)[record.HEADER_BYTES :]
        if len(pages) == self._arena.block_bytes and value.startswith(record.header(key, pages)):
            return True
        if not record.is_newer_version(value):
            self.record_failure(f"{_store_key(key)} is damaged")
            with contextlib.suppress(Unavailable), self._with_backoff():
                self._client.delete(_store_key(key))
        return False

    @contextlib.contextmanager
    def _with_backoff(self) -> Iterator[None]:
        """Turn a call's failure into Unavailable, without the password, and put off the next try."""
        import redis

        try:
            yield
        except Exception as error:
            if not isinstance(error, redis.ResponseError):  # one that refuses writes may still serve reads
                # Trying a server that refuses connections is free. Trying a silent one delays a request.
                timed_out = isinstance(error, redis.TimeoutError)
                delay = self._backoff.next(at_least=LONGEST_BACKOFF if timed_out else 0)
                self._retry_at = max(self._retry_at, time.monotonic() + delay)
            reason = str(error).replace(self._password, "***") if self._password else str(error)
            raise Unavailable(reason[:300]) from None
        self._backoff.reset()


def _store_key(key: bytes) -> str:
    return PREFIX + key.hex()


def _client(url: str) -> Any:
    """A redis-py client for `url`, not yet connected.

    No error quotes the URL, or a parser's opinion of it: any part of a bad one may be the password.
    """
    try:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ImportError:
        raise ConfigError("cache.store_url needs redis-py: pip install 'pdmesh[redis]'") from None
    try:
        scheme, _, rest = url.partition("://")
        url = f"{scheme.lower().replace('valkey', 'redis')}://{rest}"
        parts = urllib.parse.urlsplit(url)
        if parts.scheme == "unix":
            valid = bool(parts.path)
        else:
            valid = bool(parts.hostname and re.fullmatch(r"/?\d*", parts.path))
        if valid and not parts.fragment and "@" not in parts.query:
            client = redis.Redis.from_url(
                url,
                socket_timeout=SOCKET_TIMEOUT,
                socket_connect_timeout=SOCKET_TIMEOUT,
                socket_read_size=READ_BYTES,
                retry=Retry(NoBackoff(), 0),
            )
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # refuses unknown options, and dials nothing
            if not pool.connection_kwargs.get("decode_responses"):
                return client
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise ConfigError(
        "cache.store_url must be redis://[[user]:password@]host[:port][/db], the same with rediss, valkey or "
        "valkeys, or unix:///path, with the password percent-encoded and only options that redis-py knows"
    )
