"""One daemon inside a program of your own: its HTTP, control and data ports, on your event loop."""

import logging
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from typing import Self

from pdmesh.address import Address
from pdmesh.config import Config
from pdmesh.config.sources import ConfigLike, as_config, override
from pdmesh.errors import ConfigError, Unavailable
from pdmesh.http.server import serving
from pdmesh.launch.secret import with_secrets_loaded
from pdmesh.mesh.client.base import Caller
from pdmesh.mesh.member.service import Progress
from pdmesh.mesh.node.service import NodeService
from pdmesh.mesh.protocol.messages import Chunk, Drain, Generate, NodeRole, NodeStatus
from pdmesh.mesh.protocol.validation import checked
from pdmesh.mesh.router.service import RouterService
from pdmesh.mesh.service import Ports, Service
from pdmesh.mesh.upstream.service import UpstreamService

log = logging.getLogger(__name__)

DrainSeconds = Drain.__annotations__["seconds"]


class Daemon(Caller):
    """The base of `Node` and `Router`: a service and its HTTP port, which run inside `async with`.

    The HTTP port opens first, so that `/live` answers while the daemon starts.
    """

    def __init__(self, config: Config, service: Service) -> None:
        self.config = config
        self._service = service
        self._http_host = config.node.host  # a subclass may keep HTTP off the host of the other ports
        self._http: Address | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        node, security = self.config.node, self.config.security
        listen = Address.parse(self._http_host, 0)
        if listen.port:
            raise ConfigError(f"node.host {self._http_host!r} has a port: give that as node.port")
        listen = listen._replace(port=Ports.of(node).http)
        listen = await listen.for_listening(insecure=node.insecure or bool(security.secret))
        is_open = not listen.is_loopback
        if is_open and not security.api_key:
            log.warning("anyone who can reach %s can use its HTTP port: set PDMESH_API_KEY", listen.host)
        advertise = node.advertise if is_open or self._http_host == node.host else None
        async with AsyncExitStack() as stack:
            bound = await stack.enter_async_context(serving(self._service, listen, self.config))
            self._http = bound.advertised(advertise)._replace(port=bound.port)
            await stack.enter_async_context(self._service.running(self._http))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()

    @property
    def url(self) -> str:
        """Where it serves HTTP. An OpenAI client's base URL is this and `/v1`."""
        return f"http://{_started(self._http)}"

    @property
    def address(self) -> str:
        """Its control address."""
        return str(_started(self._service.address))

    async def drain(self, *, timeout: float | None = None) -> int:
        """Take no new work, and wait for what is running; return how much the time-out cut short.

        `timeout` is in seconds, by default `node.drain_seconds`. The ports stay open.
        """
        _started(self._service.address)
        return await self._service.drain(checked("timeout", timeout, DrainSeconds))

    def _stream(self, request: Generate) -> AsyncGenerator[list[Chunk], None]:
        return self._service.serve(request)

    async def _nodes(self) -> list[NodeStatus]:
        return await self._service.nodes() + self._service.lost()


class Node(Daemon):
    """A prefill, decode or `both` node. `config` is a Config, a nested dict or the path of a TOML file.

    Entering it loads the model, which cancellation has to wait out; beside vLLM or SGLang, it waits for that
    server instead. `progress` gets lines for a person, on any thread; by default they are logged.
    """

    def __init__(self, config: ConfigLike | None = None, *, progress: Progress | None = None) -> None:
        config = with_secrets_loaded(as_config(config))
        service = UpstreamService if config.model.is_upstream else NodeService
        self._node = service(config, progress or (lambda line: log.info("%s", line)))
        super().__init__(config, self._node)

    async def set_role(self, role: NodeRole | None = None) -> None:
        """Serve in this role, by default the present one, with the same model and cache. It ends a drain."""
        _started(self._service.address)
        self._node.set_role(checked("role", role, NodeRole | None))


class Router(Daemon):
    """A router, whatever `node.role` says. Given `nodes`, it serves nothing until so many have joined."""

    def __init__(self, config: ConfigLike | None = None, *, nodes: int = 0) -> None:
        config = with_secrets_loaded(override(as_config(config), {"node.role": "router"}))
        self._router = RouterService(config, nodes)
        super().__init__(config, self._router)

    async def joined(self) -> None:
        """Wait until the expected nodes have joined, or else the first one."""
        await self._router.complete.wait()


def bound_address(router: Router) -> Address:
    """The control address that a router is bound to, which is no part of its public surface.

    Nodes on the same machine dial it, since they may not be able to reach the advertised one.
    """
    return router._router.bound


async def final_drain(daemon: Daemon) -> int:
    """The drain before a daemon's process exits. Calling it off would cut every stream, so nobody may."""
    daemon._service.begin_shutdown()
    return await daemon.drain()


def _started(address: Address | None) -> Address:
    if address is None:
        raise Unavailable("the daemon is not running: use it in `async with`")
    return address
