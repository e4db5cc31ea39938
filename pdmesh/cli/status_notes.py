"""The notes under the table of `pdmesh status`, and what makes `--check` fail."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pdmesh.connector.causes import causes_of
from pdmesh.launch.servers.advice import lacks
from pdmesh.mesh.protocol.messages import NodeStatus

MAX_NAMES = 8  # nodes in one note
MAX_CAUSES = 2  # of one transport's absence
SOUND_STATES = ("ready", "draining", "drained")


def notes(nodes: list[NodeStatus], lost: list[NodeStatus]) -> list[str]:
    """A line for each fault, the gravest first."""
    return [
        *(f"{node.id} was lost {_ago(node.seconds_ago or 0)}: {node.reason}" for node in lost),
        *(f"{node.id} is {node.state}: {node.reason}" for node in nodes if node.reason),
        *_unjoined(nodes),
        *_down_links(nodes),
        *_refusals(nodes),
        *_server_lacks(nodes),
        *_gpu_faults(nodes),
        *_on_tcp(nodes),
    ]


def problems(nodes: list[NodeStatus], lost: list[NodeStatus], *, has_model: bool) -> list[str]:
    """Why the mesh is not healthy. A prefill node that is asked itself has a model; its router has none."""
    found = defaultdict(list)
    for node in [*lost, *nodes]:
        if node.state not in SOUND_STATES:
            found[node.state].append(node.id)
        if _is_alone(node):
            found["on no router"].append(node.id)
        if any(link.state == "down" for link in (node.links or {}).values()):
            found["with a link down"].append(node.id)
    answering = [node for node in nodes if node.role != "prefill"] or (nodes if has_model else [])
    can_answer = any(node.state == "ready" for node in answering)
    return [
        *([] if can_answer else ["no node is ready to answer"]),
        *(f"{_listed(names)} {problem}" for problem, names in found.items()),
    ]


def _is_alone(node: NodeStatus) -> bool:
    return node.routers is not None and all(router.state != "joined" for router in node.routers.values())


def _unjoined(nodes: list[NodeStatus]) -> Iterator[str]:
    names = defaultdict(list)
    for node in nodes:
        for address, router in (node.routers or {}).items():
            if router.state != "joined":
                names[_is_alone(node), address, router.reason].append(node.id)
    for (alone, address, reason), ids in names.items():
        how = "joined no router. At" if alone else "not joined the router at"
        yield f"{_listed(ids)} {'has' if len(ids) == 1 else 'have'} {how} {address}: {reason}"


def _down_links(nodes: list[NodeStatus]) -> Iterator[str]:
    """By owner, since one closed port takes down every reader's link."""
    ids = {node.address: node.id for node in nodes}
    readers = defaultdict(list)
    for node in nodes:
        for address, link in (node.links or {}).items():
            if link.state == "down":
                readers[ids.get(address, address), link.reason].append(node.id)
    for (owner, reason), names in readers.items():
        yield f"{_listed(names)} cannot read from {owner}: {reason}"


def _refusals(nodes: list[NodeStatus]) -> Iterator[str]:
    reported = set()
    for node in nodes:
        others = defaultdict(list)
        for other, reason in (node.refused or {}).items():
            if (other, node.id) not in reported:
                reported.add((node.id, other))
                others[reason].append(other)
        for reason, names in others.items():
            yield f"{node.id} is never paired with {_listed(names)}: {reason}"


def _server_lacks(nodes: list[NodeStatus]) -> Iterator[str]:
    names = defaultdict(list)
    for node in nodes:
        for lack in lacks(node).values():
            names[lack].append(node.id)
    for lack, ids in names.items():
        yield f"On {_listed(ids)}, the server has {lack.effect}: {lack.fix}"


def _gpu_faults(nodes: list[NodeStatus]) -> Iterator[str]:
    names = defaultdict(list)
    for node in nodes:
        for transport, reason in (node.gpu_faults or {}).items():
            names[transport, reason].append(node.id)
    for (transport, reason), ids in names.items():
        what = "rdma is staged through host memory" if transport == "rdma" else f"{transport} has failed"
        yield f"On {_listed(ids)}, {what}: {reason}"


def _on_tcp(nodes: list[NodeStatus]) -> Iterator[str]:
    """One note for the whole mesh, with the commonest causes."""
    links = [link for node in nodes for link in (node.links or {}).values()]
    on_tcp = [link for link in links if (link.transport, link.state) == ("tcp", "up") and link.reason]
    causes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for reason, count in Counter(link.reason for link in on_tcp).items():
        for transport, cause in causes_of(reason).items():
            causes[transport][cause] += count
    if causes:
        missing = " and no ".join(
            f"{transport} ({'; or '.join(cause for cause, _ in counts.most_common(MAX_CAUSES))})"
            for transport, counts in causes.items()
        )
        yield f"No {missing}, so tcp carries {len(on_tcp)} of {len(links)} links. See `pdmesh doctor --peer`."


def _ago(seconds: float) -> str:
    return f"{seconds:.0f} s ago" if seconds < 120 else f"{seconds / 60:.0f} min ago"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more
