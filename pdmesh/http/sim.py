"""Routes that only a node with the sim engine has."""

from aiohttp import web

from pdmesh.mesh.node import NodeService


def routes(service: NodeService) -> list[web.RouteDef]:
    return []
