"""The public surface of whichever pdmesh is imported. Each area takes pytest's `request` to a snapshot."""

from tests.releases.surface import commands, http, python, vllm, wire

AREAS = {
    "python": python.names,
    "pytest": python.plugin,
    "commands": commands.flags,
    "config": commands.config,
    "http": http.routes,
    "vllm": vllm.connector,
    "wire": wire.messages,
}
