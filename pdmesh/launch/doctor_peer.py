"""`doctor --peer`: each port of another daemon, and a real read from it over each transport."""

from contextlib import AsyncExitStack

from msgspec.structs import replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.connector.core import ConnectorCore, endpoint_for
from pdmesh.connector.transports import TRANSPORTS
from pdmesh.data.pool import KVPool
from pdmesh.errors import Error, Mismatch, Unauthorized
from pdmesh.launch.connect import DaemonConnection, connect_to_daemon
from pdmesh.launch.doctor import Finding
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS, DaemonAddress
from pdmesh.mesh.protocol.kv_transfer import PROBE
from pdmesh.mesh.protocol.messages import Nothing

NO_HTTP = "check that it is running, that its --host is not loopback, and that no firewall drops its --port"
NO_CONTROL = "open its --control-port, by default the HTTP port + 1, in firewalls and port mappings"
NO_SECRET = "give this command the mesh's secret, with --secret-file or PDMESH_SECRET, and only if it has one"
NO_VERSION = "upgrade the older of the two"
NO_ADVERTISE = "start it with --advertise, and a host or host:port at which other machines reach it"
NO_READ = {
    "rdma": "run `pdmesh doctor` at both ends, and choose a fabric with transfer.rdma_subnet or rdma_device",
    "shm": "it works only between processes of one user on one machine",
    "tcp": "open its --data-port, by default the HTTP port + 2; the port must have the same number outside",
}


async def examine_peer(text: str, config: Config) -> dict[str, dict[str, Finding]]:
    """Its ports, and the transports, best first. A port that fails ends it, and a router has no transport."""
    target = DaemonAddress(text)
    ports: dict[str, Finding] = {}
    findings = {"ports": ports}
    async with AsyncExitStack() as stack:
        try:
            if str(target).startswith("http://"):
                await target.look_up()
                ports["http"] = Finding(True, f"{target} answers")
        except Error as error:
            ports["http"] = Finding(False, str(error), NO_HTTP)
            return findings
        try:
            daemon = await stack.enter_async_context(connect_to_daemon(target, config))
            nodes = await daemon.nodes()
        except Error as error:
            fix = {Unauthorized: NO_SECRET, Mismatch: NO_VERSION}.get(type(error), NO_CONTROL)
            ports["control"] = Finding(False, str(error), fix)
            return findings
        how = "with the secret" if daemon.secrets else "and has no secret"
        who = "a router" if daemon.is_router else f"{nodes[0].id}, version {nodes[0].version},"
        ports["control"] = Finding(True, f"{who} answers at {daemon.peer.address} {how}")
        if not daemon.is_router:
            ports["advertised"] = await _advertised(daemon, nodes[0].address or "")
            findings["transports"] = {name: await _read(daemon, name, config) for name in TRANSPORTS}
    return findings


async def _advertised(daemon: DaemonConnection, address: str) -> Finding:
    """Routers and peers dial this address, whichever one the user gave."""
    try:
        peer = await daemon.endpoint.connect(Address.parse(address))
    except Error as error:
        return Finding(False, f"it tells peers to dial {address}: {error.message}", NO_ADVERTISE)
    if peer.hello.epoch != daemon.peer.hello.epoch:
        return Finding(False, f"it tells peers to dial {address}, which is another daemon", NO_ADVERTISE)
    return Finding(True, f"peers dial {address}")


async def _read(daemon: DaemonConnection, transport: str, config: Config) -> Finding:
    """Read one block as a node would, into a pool like the peer's."""
    hello, address = daemon.peer.hello, daemon.peer.address
    assert hello.layout
    if missing := hello.transports.get(transport, "it does not know this transport"):
        return Finding(False, "the peer does not have it", f"at the peer, {missing}")
    transfer = replace(config.transfer, transport=transport, verify=False)
    pool = KVPool(hello.layout, 1)
    endpoint = endpoint_for(pool, transfer, secret=daemon.secrets, model_id=hello.model_id)
    async with endpoint, AsyncExitStack() as stack:
        try:
            connector = await stack.enter_async_context(ConnectorCore(pool, endpoint, transfer))
        except Error as error:
            return Finding(False, "this machine does not have it", error.message)
        try:
            peer = await endpoint.connect(address)
            with peer.open(PROBE, Nothing(), 2 * REPLY_SECONDS) as replies:
                manifest = replace(await replies.one(), address=str(address)).to_manifest()
                done = await connector.load(manifest, [0], timeout=REPLY_SECONDS)
        except Error as error:
            return Finding(False, error.message, NO_READ[transport])
    return Finding(True, f"read {done.nbytes:,} bytes in {done.seconds * 1000:.1f} ms, connecting included")
