"""The other process of the disk tier's tests: `python -m tests.cache.tiers.daemon JOB FOLDER`."""

import os
import signal
import sys
from pathlib import Path

from pdmesh.cache.tiers import folder
from tests.cache.tiers.rig import Rig, chain, gib

ROOM = 40


def churn(rig, name):
    """Saves chains of its own and common ones, far more than fit, and checks whatever it can read."""
    for number in range(30):
        for hashes in (chain((name, number), 5), chain(("common", number % 3), 5)):
            rig.fetch(hashes)
            rig.save(hashes)
    assert rig.stats("disk").errors == 0


def share_then_die(path):
    rig = Rig(disk_path=path, disk_gib=gib(ROOM))
    print("ready", flush=True)
    churn(rig, "child")
    print("churned", flush=True)
    sys.stdin.readline()
    rig.save(chain("last", 3))

    def die(*_, **__):
        os.truncate(Path(path, "pdmesh-kv-v1", "partial"), 5000)
        os.kill(os.getpid(), signal.SIGKILL)

    folder.os.rename = die
    rig.save(chain("last", 6))


def fill(path):
    """`path` is a file system of 256 KiB, far less than the bound."""
    rig = Rig(disk_path=path)
    filler = Path(path, "filler")
    with filler.open("wb", buffering=0) as file:
        file.write(bytes(1 << 20))
    rig.save(chain("refused", 4))
    assert rig.fetch(chain("refused", 4)) == 0
    assert (rig.stats("disk").errors, rig.stats("disk").dropped) == (1, 4)
    filler.unlink()
    for number in range(10):
        rig.save(chain(number, 4))
        assert rig.fetch(chain(number, 4)) == 4
    assert rig.fetch(chain(0, 4)) == 0
    assert rig.stats("disk").errors > 1
    rig.close()


if __name__ == "__main__":
    {"share_then_die": share_then_die, "fill": fill}[sys.argv[1]](sys.argv[2])
