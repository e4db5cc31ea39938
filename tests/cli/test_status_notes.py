"""The notes of `pdmesh status` stay short, however large the mesh."""

from pdmesh.cli.status_notes import notes, problems
from pdmesh.data.rdma.verbs import HOW_TO_INSTALL
from pdmesh.data.shm import HOW_TO_ALLOW
from pdmesh.mesh.protocol.messages import LinkStatus, NodeStatus, UpstreamStatus


def node(name, state="ready", **fields):
    return NodeStatus(name, name.partition("-")[0], state, 1, "", f"{name}:8001", **fields)


def test_a_mesh_on_tcp_gets_one_note_even_from_older_nodes():
    def link(pid):
        rdma = f"RDMA needs pyverbs, which is not installed: {HOW_TO_INSTALL}"
        shm = f"cannot read process {pid}: Operation not permitted; {HOW_TO_ALLOW}"
        return LinkStatus("tcp", f"no rdma: {rdma}; no shm: {shm}")

    nodes = [node(f"decode-{n}", links={f"{pid}:1": link(pid) for pid in range(10)}) for n in range(10)]
    assert notes(nodes, []) == [
        "No rdma (RDMA needs pyverbs, which is not installed) and no shm (cannot read the peer's memory: "
        "Operation not permitted), so tcp carries 100 of 100 links. See `pdmesh doctor --peer`."
    ]
    assert problems(nodes, [], has_model=True) == []


def test_links_that_are_down_are_told_by_owner():
    links = {"prefill-0:8001": LinkStatus("none", "tcp fell silent", "down")}
    nodes = [node("prefill-0"), node("decode-0", links=links), node("decode-1", links=links)]
    assert notes(nodes, []) == ["decode-0, decode-1 cannot read from prefill-0: tcp fell silent"]
    assert problems(nodes, [], has_model=True) == ["decode-0, decode-1 with a link down"]


def test_a_failed_path_to_the_gpu_is_told_once_for_its_nodes():
    nodes = [node(f"decode-{n}", gpu_faults={"rdma": "no peermem"}) for n in range(2)]
    assert notes([*nodes, node("prefill-0", gpu_faults={"ipc": "wrong bytes"})], []) == [
        "On decode-0, decode-1, rdma is staged through host memory: no peermem",
        "On prefill-0, ipc has failed: wrong bytes",
    ]


def test_a_drain_is_no_problem_while_another_node_can_answer():
    drained = [node("prefill-0"), node("decode-0", "drained")]
    assert problems([*drained, node("decode-1")], [], has_model=True) == []
    assert problems([*drained, node("decode-1", "unreachable")], [], has_model=True) == [
        "no node is ready to answer",
        "decode-1 unreachable",
    ]


def test_what_servers_lack_is_told_once_they_have_answered():
    bare = UpstreamStatus("vllm", "http://127.0.0.1:9000")
    nodes = [node(name, upstream=bare) for name in ("decode-0", "both-0")]
    nodes.append(node("decode-1", "stalled", upstream=bare, reason="its server does not answer"))
    nodes.append(node("decode-2", upstream=UpstreamStatus("vllm", "", connector="nixl", kv_events=True)))
    assert [note.partition(", as in")[0] for note in notes(nodes, [])] == [
        "decode-1 is stalled: its server does not answer",
        "On decode-0, the server has no KV connector, so no request is split: "
        "start it with --kv-transfer-config",
        "On decode-0, both-0, the server has no KV events, so routers cannot see its prefix cache: "
        "start it with --kv-events-config",
    ]
