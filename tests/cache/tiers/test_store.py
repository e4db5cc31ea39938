import signal
import socket
import struct
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdmesh import ConfigError
from pdmesh.cache.tiers import record, store
from tests.cache.tiers.rig import chain, kv, wait_for
from tests.cache.tiers.test_disk import DAMAGE

A, B = chain("a", 6), chain("b", 6)
system = pytest.mark.system


def name(key):
    return f"pdmesh:kv:v1:{key.hex()}"


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        "http://:hunter2@127.0.0.1:1",
        "redis://:hunter2",
        "redis://:hunter2/x@127.0.0.1:1",
        "redis://127.0.0.1:1/hunter2@127.0.0.1:1",
        "redis://:hunter2#x@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1/first",
        "redis://:hunter2@127.0.0.1:1?colour=red",
        "redis://:hunter2@127.0.0.1:1?decode_responses=1",
        "unix://",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(rigs, url):
    with pytest.raises(ConfigError, match=r"cache\.store_url must be") as refused:
        rigs(store_url=url)
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))


def test_a_missing_library_is_named(rigs, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ConfigError, match=r"pdmesh\[redis\]"):
        rigs(store_url="redis://127.0.0.1:1")


@pytest.mark.parametrize("listens", [False, True])
def test_a_store_that_is_down_or_silent_is_a_miss_and_is_left_alone(rigs, monkeypatch, caplog, listens):
    for constant, seconds in {"SOCKET_TIMEOUT": 0.05, "FIRST_BACKOFF": 60, "LONGEST_BACKOFF": 60}.items():
        monkeypatch.setattr(store, constant, seconds)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        rig = rigs(store_url=f"Valkey://:hunter2@127.0.0.1:{dead.getsockname()[1]}", host_blocks=8)
        rig.save(A)
        assert (rig.fetch(A), rig.fetch(B), rig.fetch(B)) == (6, 0, 0)
    assert rig.stats("store") == (0, 0, 2, 1, 6)
    assert "store tier failed" in caplog.text
    assert "hunter2" not in caplog.text


@system
def test_nodes_share_values_that_expire_unless_saved_again(server, rigs, tmp_path):
    rig = rigs(store_url=server.url, store_ttl_seconds=5000)
    rig.save(A)
    assert rigs(store_url=server.url).fetch(A) == 6
    assert rigs(store_url=f"unix://:s3cret%2Fword@{tmp_path}/store.sock").fetch(A) == 6
    assert server.client.get(name(A[0])) == record.header(A[0], memoryview(kv(A[0]))) + kv(A[0])
    assert 4000 < server.client.ttl(name(A[0])) <= 5000
    server.client.expire(name(A[0]), 100)
    rig.save(A)
    assert server.client.ttl(name(A[0])) > 4000


@system
def test_a_damaged_value_is_a_miss_and_the_next_save_mends_it(server, rigs):
    rig = rigs(store_url=server.url)
    rig.save(A)
    for count, damage in enumerate(DAMAGE.values(), 1):
        server.client.set(name(A[3]), damage(*server.client.mget(name(A[3]), name(A[4]))))
        assert (rig.fetch(A), rig.stats("store").errors) == (3, count)
        rig.save(A)
        assert rig.fetch(A) == 6


@system
def test_a_later_version_is_neither_read_nor_replaced(server, rigs):
    rig = rigs(store_url=server.url)
    rig.save(A)
    server.client.setrange(name(A[2]), 8, struct.pack("<I", 2))
    later = server.client.get(name(A[2]))
    assert rig.fetch(A) == 2
    rig.save(A)
    assert server.client.get(name(A[2])) == later


@system
def test_a_full_store_still_serves(server, rigs, caplog):
    rig = rigs(store_url=server.url)
    rig.save(A)
    server.client.config_set("maxmemory", 1)
    rig.save(B)
    assert (rig.fetch(A), rig.fetch(B)) == (6, 0)
    assert (rig.stats("store").errors, rig.stats("store").dropped) == (1, 6)
    assert "maxmemory" in caplog.text
    assert "pdmeshKV" not in caplog.text


@system
def test_a_wrong_password_is_a_miss_and_is_not_logged(server, rigs, caplog):
    assert rigs(store_url=server.url.replace("s3cret", "hunter2")).fetch(A) == 0
    assert "password" in caplog.text
    assert "hunter2" not in caplog.text


@system
@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_the_store_dies_and_comes_back_under_load(server, rigs, monkeypatch, fault):
    monkeypatch.setattr(store, "SOCKET_TIMEOUT", 0.3)
    monkeypatch.setattr(store, "LONGEST_BACKOFF", 0.2)
    nodes = [rigs(store_url=server.url) for _ in range(2)]
    stop = threading.Event()

    def load(rig):
        number = 0
        while not stop.is_set():
            rig.save(chain(number % 50, 20), wait=False)
            rig.fetch(chain((number - 1) % 50, 20))
            number += 1

    def all_count_more(what, by):
        before = [getattr(rig.stats("store"), what) for rig in nodes]
        for rig, count in zip(nodes, before, strict=True):
            wait_for(lambda rig=rig, count=count: getattr(rig.stats("store"), what) >= count + by)

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load, rig) for rig in nodes]
        try:
            for _ in range(2):
                all_count_more("hits", 100)
                server.kill() if fault == "killed" else server.process.send_signal(signal.SIGSTOP)
                all_count_more("errors", 2)
                server.start() if fault == "killed" else server.process.send_signal(signal.SIGCONT)
            all_count_more("hits", 100)
        finally:
            stop.set()
    for ended in loads:
        ended.result()
