"""A real Valkey or Redis server on loopback, which keeps nothing when it dies."""

import shutil
import socket
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.cache.tiers.rig import wait_for

PASSWORD = "s3cret/word"


class Server:
    def __init__(self, folder):
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        assert self._program, "install valkey-server or redis-server"
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD]
        options += ["--unixsocket", "store.sock"]
        self.process = subprocess.Popen(
            [self._program, *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def _answers(self):
        assert self.process.poll() is None, "the server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
