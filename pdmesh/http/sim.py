"""Routes that only a node with the sim engine has."""

from aiohttp import web

from pdmesh.engine.sim.simulation import Simulation
from pdmesh.errors import Unavailable
from pdmesh.http.bodies import json_response, read_object
from pdmesh.mesh.node.service import NodeService

PATH = "/admin/config"
MAX_SETTINGS_BYTES = 16 << 10


def routes(service: NodeService) -> list[web.RouteDef]:
    def simulation() -> Simulation:
        if not (service.address and isinstance(service.injector, Simulation)):
            raise Unavailable("the node is not running yet")
        return service.injector

    async def show(request: web.Request) -> web.Response:
        return json_response(simulation().settings)

    async def change(request: web.Request) -> web.Response:
        values = await read_object(request, dict, MAX_SETTINGS_BYTES)
        simulation().change(values)
        return await show(request)

    return [web.get(PATH, show), web.post(PATH, change)]
