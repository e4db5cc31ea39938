"""What a node's server lacks, and the flags that supply it, for `status` and `doctor`."""

from typing import NamedTuple

from pdmesh.mesh.protocol.messages import NodeStatus

ANSWERED = ("ready", "draining", "drained")  # the states in which a node knows its server
CONNECTOR_FLAGS = {
    "vllm": "--kv-transfer-config",
    "sglang": "--disaggregation-mode and --disaggregation-transfer-backend pdmesh",
}


class Lack(NamedTuple):
    """Something that a server was started without."""

    effect: str
    fix: str


def lacks(node: NodeStatus) -> dict[str, Lack]:
    """By `connector` and `kv_events`. A node of role `both` needs no connector."""
    server, found = node.upstream, {}
    if not server or node.state not in ANSWERED:
        return {}
    if not server.connector and node.role != "both":
        flags = CONNECTOR_FLAGS.get(server.engine, "a KV connector")
        found["connector"] = Lack("no KV connector, so no request is split", _start_with(flags))
    if not server.kv_events:
        effect = "no KV events, so routers cannot see its prefix cache"
        found["kv_events"] = Lack(effect, _start_with("--kv-events-config"))
    return found


def _start_with(flags: str) -> str:
    return f"start it with {flags}, as in docs/operate/fleets.md"
