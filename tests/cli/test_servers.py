"""`status`, `drain` and `doctor --peer`, against nodes beside stand-in servers."""

import json
import re

from tests.launch.processes import invoked
from tests.mesh.upstream.conftest import Fleet


async def test_the_commands_show_a_server_and_why_it_is_stalled():
    async with Fleet() as fleet:
        await fleet.open()
        server, url = await fleet.add("decode", {"node.id": "my_node"}), fleet.router.url
        shown = (await invoked("status", "--url", url)).stdout
        assert re.search(r"^my_node +decode +ready +\S+ +vllm \S+ +pdmesh ", shown, re.M)
        checked = await invoked("doctor", "--peer", server.node.url)
        assert (checked.exit_code, server.url in checked.stdout) == (0, True)
        assert "Its server moves the KV" in checked.stdout
        changed = await invoked("drain", server.node.url, "--role", "both")
        assert (changed.exit_code, (await fleet.status(server))["role"]) == (0, "both")

        await server.kill()
        await fleet.await_state(server, "stalled")
        shown = await invoked("status", "--url", url, "--check")
        assert (shown.exit_code, "my_node is stalled: cannot connect" in shown.stdout) == (1, True)
        checked = await invoked("doctor", "--peer", server.node.url, "--json")
        assert (checked.exit_code, json.loads(checked.stdout)["server"]["server"]["ok"]) == (1, False)
        assert re.search(r"^my_node +no +vllm", (await invoked("doctor", "--peer", url)).stdout, re.M)
