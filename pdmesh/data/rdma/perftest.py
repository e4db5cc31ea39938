"""`ib_read_bw`, from the perftest package, as the limit of the link that the transport would use."""

import re
from collections.abc import Sequence

from pdmesh.config.schema import TransferConfig
from pdmesh.data.memory import Region
from pdmesh.data.rdma import ports
from pdmesh.errors import Unavailable

# Bytes, iterations, peak Gbit/s, average Gbit/s, millions of messages a second.
RESULT = re.compile(r"^ *\d+\s+\d+\s+[\d.]+\s+([\d.]+)\s+[\d.]+\s*$", re.MULTILINE)


def command(
    config: TransferConfig,
    piece_bytes: int,
    port: int,
    server: str | None = None,
    *,
    regions: Sequence[Region] = (),
    seconds: int = 4,
) -> list[str]:
    """The server's command line or, given the server's host, the client's. They meet on the TCP `port`.

    Build each on the host that runs it, with its pool's `regions` if it has several NICs.
    """
    nic = ports.select(config, regions).own[0]
    return [
        "ib_read_bw",
        f"--ib-dev={nic.device}",
        f"--ib-port={nic.port}",
        f"--gid-index={nic.gid_index}",
        f"--tclass={config.rdma_traffic_class}",
        f"--pkey_index={nic.pkey_index}",
        f"--sl={config.rdma_service_level}",
        f"--size={piece_bytes}",
        f"--port={port}",
        f"--duration={seconds}",
        "--report_gbits",
        "--CPU-freq",
        *([server] if server else []),
    ]


def gigabytes_per_second(output: str) -> float:
    """The average, from what the client printed."""
    result = RESULT.search(output)
    if not result:
        raise Unavailable(f"ib_read_bw gave no result: {output.strip()[-300:]!r}")
    return float(result[1]) / 8
