"""`doctor --peer`: each port of a daemon or a bare connector, and a link to it over each transport."""

from contextlib import AsyncExitStack
from typing import NamedTuple

import torch
from msgspec.structs import asdict, replace

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.connector.core import ConnectorCore, endpoint_for
from pdmesh.connector.transports import TRANSPORTS
from pdmesh.control.messages import Hello
from pdmesh.data.device import is_gpu
from pdmesh.data.memory import HOST
from pdmesh.data.pool import KVPool
from pdmesh.errors import Error, Mismatch, ProtocolError, Unauthorized
from pdmesh.launch.connect import DaemonConnection, connect_to_daemon
from pdmesh.launch.doctor import Finding, gpudirect
from pdmesh.launch.servers.advice import ANSWERED, lacks
from pdmesh.mesh.protocol.discovery import REPLY_SECONDS, DaemonAddress
from pdmesh.mesh.protocol.kv_transfer import PROBE
from pdmesh.mesh.protocol.messages import NodeStatus, Nothing

NO_HTTP = "check that it is running, that its --host is not loopback, and that no firewall drops its --port"
NO_CONTROL = "open its --control-port, by default the HTTP port + 1, in firewalls and port mappings"
NO_SECRET = "give this command the mesh's secret, with --secret-file or PDMESH_SECRET, and only if it has one"
NO_VERSION = "upgrade the older of the two"
NO_ADVERTISE = "start it with --advertise, and a host or host:port at which other machines reach it"
NO_SERVER = "read the server's log, and check the node's --upstream and PDMESH_UPSTREAM_API_KEY"
NO_READ = {
    "ipc": "it works only between processes on one machine, whose GPUs have peer access",
    "rdma": "run `pdmesh doctor` at both ends, and choose a fabric with transfer.rdma_subnet or rdma_device",
    "shm": "it works only between processes of one user on one machine",
    "tcp": "open its --data-port, by default the HTTP port + 2; the port must have the same number outside",
}
NO_DATA = "give the connector a data_port, and open it; the port must have the same number outside"
# A bare connector has no block that holds nobody's KV. These are what making a link proves.
LINKED = {
    "ipc": "mapped its pools, and read a pattern from its GPU",
    "rdma": "linked, and made a trial read",
    "shm": "linked, and read a few random bytes of its memory",
    "tcp": "linked, and its data port admitted this end; no KV was read",
}


class _Trial(NamedTuple):
    """How a link over one transport went."""

    finding: Finding
    staged: bool = False  # at either end
    fault: str = ""  # why it was at this one


async def examine_peer(
    text: str, config: Config, device: torch.device = HOST
) -> dict[str, dict[str, Finding]]:
    """Its ports, and the transports, best first. A port that fails ends it, and a router has no transport.

    Nor has a node beside an engine: its server is described instead, as are those of a router's nodes.
    """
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
            node = await _node_of(daemon)
            members = await daemon.nodes() if daemon.is_router else []
        except Error as error:
            fix = {Unauthorized: NO_SECRET, Mismatch: NO_VERSION}.get(type(error), NO_CONTROL)
            ports["control"] = Finding(False, error.message, fix)
            return findings
        how = "with the secret" if daemon.secrets else "and has no secret"
        kind = "a router" if daemon.is_router else "a connector"
        who = f"{node.id}, version {node.version}," if node else kind
        ports["control"] = Finding(True, f"{who} answers at {daemon.peer.address} {how}")
        if daemon.is_router:
            if servers := {each.id: _in_short(_server(each)) for each in members if each.upstream}:
                findings["servers"] = servers
            return findings
        if node:
            ports["advertised"] = await _advertised(daemon, node.address or "")
        else:
            findings["connector"] = _described(daemon.peer.hello)
        if node and node.upstream:
            return findings | {"server": _server(node)}
        tried = {name: await _try(daemon, node, name, config, device) for name in TRANSPORTS}
        findings["transports"] = {name: trial.finding for name, trial in tried.items()}
        rdma = tried["rdma"]
        if rdma.finding.ok and (rdma.staged or is_gpu(device)):
            findings["gpu"] = {"gpudirect": gpudirect(rdma.finding.detail, rdma.fault, staged=rdma.staged)}
    return findings


async def _node_of(daemon: DaemonConnection) -> NodeStatus | None:
    """None for a router, and for a bare connector, which holds KV but serves no status."""
    if daemon.is_router:
        return None
    try:
        return (await daemon.nodes())[0]
    except ProtocolError:
        return None


def _server(node: NodeStatus) -> dict[str, Finding]:
    """What a node says of its server, which may listen where only the node can reach it."""
    server = node.upstream
    assert server
    name = f"{f'{server.engine} {server.version}'.strip()} at {server.url}"
    if node.state not in ANSWERED:
        return {"server": Finding(False, f"{name}: {node.reason or f'its node is {node.state}'}", NO_SERVER)}
    return {
        "server": Finding(True, name),
        "connector": Finding(True, f"KV moves by {server.connector}" if server.connector else "no hand-offs"),
        "kv_events": Finding(True, "its cached prefixes are published"),
        **{key: Finding(False, *lack) for key, lack in lacks(node).items()},
    }


def _in_short(findings: dict[str, Finding]) -> Finding:
    fixes = "; ".join(each.fix for each in findings.values() if each.fix)
    return Finding(not fixes, "; ".join(each.detail for each in findings.values()), fixes or None)


def _described(hello: Hello) -> dict[str, Finding]:
    """What a reader must have in common with it."""
    assert hello.layout_message
    fields = asdict(hello.layout_message)
    layout = ", ".join(f"{name} {value}" for name, value in fields.items() if value or name == "tp_rank")
    return {"layout": Finding(True, layout), "model": Finding(True, hello.model_id or "it has no model_id")}


async def _advertised(daemon: DaemonConnection, address: str) -> Finding:
    """Routers and peers dial this address, whichever one the user gave."""
    try:
        peer = await daemon.endpoint.connect(Address.parse(address))
    except Error as error:
        return Finding(False, f"it tells peers to dial {address}: {error.message}", NO_ADVERTISE)
    if peer.hello.epoch != daemon.peer.hello.epoch:
        return Finding(False, f"it tells peers to dial {address}, which is another daemon", NO_ADVERTISE)
    return Finding(True, f"peers dial {address}")


async def _try(
    daemon: DaemonConnection, node: NodeStatus | None, transport: str, config: Config, device: torch.device
) -> _Trial:
    """Link as a reader would, from a pool like the peer's. From a node, also read a block."""
    hello, address = daemon.peer.hello, daemon.peer.address
    assert hello.layout
    if missing := hello.transports.get(transport, "it does not know this transport"):
        return _Trial(Finding(False, "the peer does not have it", f"at the peer, {missing}"))
    if transport == "ipc" and not is_gpu(device):
        return _Trial(Finding(False, "not tried", "give --device cuda to try it"))
    transfer = replace(config.transfer, transport=transport, verify=False, gather_mib=0)
    pool = KVPool(hello.layout, 1, device)
    endpoint = endpoint_for(pool, transfer, secret=daemon.secrets, model_id=hello.model_id)
    async with endpoint, AsyncExitStack() as stack:
        try:
            connector = await stack.enter_async_context(ConnectorCore(pool, endpoint, transfer))
        except Error as error:
            return _Trial(Finding(False, "this machine does not have it", error.message))
        try:
            peer = await endpoint.connect(address)
            if node:
                with peer.open(PROBE, Nothing(), 2 * REPLY_SECONDS) as replies:
                    manifest = replace(await replies.one(), address=str(address)).to_manifest()
                    done = await connector.load(manifest, [0], timeout=REPLY_SECONDS)
                detail = f"read {done.nbytes:,} bytes in {done.seconds * 1000:.1f} ms, connecting included"
                staged = done.staged
            else:
                detail, staged = LINKED[transport], (await connector.owners.links.best(peer)).through_host
        except Error as error:
            fix = NO_DATA if transport == "tcp" and not node else NO_READ[transport]
            return _Trial(Finding(False, error.message.removeprefix(f"no {transport}: "), fix))
        return _Trial(Finding(True, detail), staged, connector.stats().gpu_faults.get(transport, ""))
