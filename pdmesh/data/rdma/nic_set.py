"""The NICs that one transport has open, each with all its memory registered, and the ports that it uses.

Ports go down, come back and change their addresses. An open NIC's asynchronous events say when to choose
again. For the others, and for a device that returns from a reset, the set watches sysfs.
"""

import asyncio
import contextlib
import ipaddress
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdmesh.data.device import is_gpu
from pdmesh.data.memory import Region
from pdmesh.data.rdma import ports
from pdmesh.data.rdma import verbs as abi
from pdmesh.data.rdma.gpu_direct import prove_gpu_direct
from pdmesh.data.rdma.handshake import RegisteredRegion
from pdmesh.data.rdma.nic import Nic, Registration
from pdmesh.data.rdma.ports import Port
from pdmesh.data.rdma.ports.discovery import DEVICES
from pdmesh.data.rdma.ports.interfaces import local_addresses
from pdmesh.data.transport import TransportContext
from pdmesh.errors import Unavailable
from pdmesh.tasks import Tasks
from pdmesh.threads import in_thread

log = logging.getLogger(__name__)

WATCH_SECONDS = 10.0


class OpenNic(NamedTuple):
    """A NIC, and the transport's memory under its keys. The lists are in the same order on every NIC."""

    nic: Nic
    local: list[RegisteredRegion]  # the context's regions
    shared: list[RegisteredRegion]  # those of them that peers read
    proof: RegisteredRegion
    slots: RegisteredRegion
    slot_buffers: RegisteredRegion
    registrations: list[Registration]  # pyverbs deregisters an MR that nothing refers to


class NicSet:
    """`own` are the ports that loads are spread over now. `on_change` is called after each new choice."""

    def __init__(
        self, context: TransportContext, proof: Region, slot_buffers: Region, on_change: Callable[[], None]
    ) -> None:
        self.own: list[Port] = []
        self.selection: ports.Selection | None = None
        self._context = context
        self._proof = proof
        self._slot_buffers = slot_buffers
        self._on_change = on_change
        self._why_none = ""
        self._usual: set[str] = set()  # the names of the ports at start-up
        self._active: tuple[Port, ...] = ()  # at the last look, whether or not any could be opened
        self._open: dict[str, OpenNic] = {}  # by device
        self._refused: dict[str, str] = {}  # why a device could not be opened, until the ports change
        self._dead: list[Nic] = []  # links may still refer to them
        self._opening = asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()

    @property
    def is_short(self) -> bool:
        """Whether it has fewer ports than it started with."""
        return len(self.own) < len(self._usual)

    async def start(self) -> None:
        """Open the selected ports. One that fails is left out, unless all do."""
        seen = _signs_of_ports()
        await self._select()
        self._usual = {port.name for port in self.own}
        self._tasks.spawn(self._follow_changes())
        self._tasks.spawn(self._watch(seen))

    def require_ports(self) -> list[Port]:
        if not self.own:
            raise Unavailable(self._why_none)
        return self.own

    def __getitem__(self, port: Port) -> OpenNic:
        if port.device not in self._open:
            raise Unavailable(f"{port.device} has failed")
        return self._open[port.device]

    async def open(self, port: Port) -> None:
        """Open the port's NIC and register the memory, unless that has been done.

        Registering blocks the loop. It holds the GIL, so a thread would not help.
        """
        async with self._opening:
            if port.device in self._open:
                return
            if port.device in self._refused:
                raise Unavailable(self._refused[port.device])
            nic = Nic(port.device, self._context.config)
            try:
                opened = await self._register(nic, port)
            except BaseException as error:
                nic.close()
                if isinstance(error, Unavailable):
                    self._refused[port.device] = error.message
                raise
            self._open[port.device] = opened
            self._loop.add_reader(nic.event_fd, self._on_events, nic)

    async def _register(self, nic: Nic, port: Port) -> OpenNic:
        bases = np.concatenate([source.base_array.ravel() for source in self._context.sources])
        registrations, shared, on_gpu = [], [], set()
        for region in self._context.regions:
            is_source = bool(((bases >= region.address) & (bases < region.address + region.length)).any())
            registration = nic.register(region, shared=is_source)
            registrations.append(registration)
            if is_source:
                shared.append(registration.remote)
            if is_gpu(region.device):
                on_gpu.add((region.device, registration.is_dma_buf))
        for device, is_dma_buf in on_gpu:
            await prove_gpu_direct(nic, port, device, as_dma_buf=is_dma_buf)
        local = [registration.local for registration in registrations]
        proof = nic.register(self._proof, shared=True)
        slots = nic.register(self._context.slots.region, shared=True)
        buffers = nic.register(self._slot_buffers, shared=False)
        registrations += proof, slots, buffers
        return OpenNic(nic, local, shared, proof.remote, slots.remote, buffers.local, registrations)

    async def _select(self) -> None:
        context = self._context
        before, self._active = self._active, ()
        selection = ports.select(context.config, context.regions, context.device)
        self._active = selection.gids
        if self._active != before:  # not at every look, since a try holds the GIL to register the pool
            self._refused.clear()
        own, problems = [], []
        for port in selection.own:
            try:
                await self.open(port)
                own.append(port)
            except Unavailable as error:
                problems.append(error.message)
        if not own:
            raise Unavailable(problems[0])
        if own != self.own:
            for problem in problems:
                log.warning("RDMA does without a NIC: %s", problem)
            log.info("RDMA uses %s", " and ".join(map(str, own)))
        self.selection, self.own = selection, own

    def _on_events(self, nic: Nic) -> None:
        events = nic.events()
        if abi.EVENT_DEVICE_FATAL in events:
            self._loop.remove_reader(nic.event_fd)
            self._dead.append(self._open.pop(nic.name).nic)
        # Every pod that starts on the host adds a GID, and looking at all ports again holds the GIL.
        if events & abi.PORT_EVENTS or (abi.EVENT_GID_CHANGE in events and not self._is_as_usual(nic)):
            self._changed.set()

    def _is_as_usual(self, nic: Nic) -> bool:
        """Whether it has the ports that it started with, and those on `nic` still have their addresses."""
        return {port.name for port in self.own if port.routable} == self._usual and all(
            _has_its_address(nic, port) for port in self.own if port.device == nic.name
        )

    async def _watch(self, seen: set[str]) -> None:
        """Choose again when a port or an address is new. One that goes matters only if it is in use."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            before, seen = seen, await in_thread(_signs_of_ports)
            if seen - before or not self.own:
                self._changed.set()

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self._select()
            except (Unavailable, OSError) as error:  # sysfs fails while a device is being removed
                if self.own:
                    log.warning("RDMA has lost its ports: %s", error)
                self.selection, self.own, self._why_none = None, [], str(error)
            self._on_change()

    async def close(self) -> None:
        await self._tasks.close()
        for opened in self._open.values():
            if not opened.nic.closed:
                self._loop.remove_reader(opened.nic.event_fd)
                opened.nic.close()
        for nic in self._dead:
            nic.close()


def _signs_of_ports() -> set[str]:
    """The active ports and this namespace's routable addresses, found without opening a device."""
    signs: set[str] = set()
    with contextlib.suppress(OSError, Unavailable):  # a device went meanwhile
        signs.update(str(address) for address in local_addresses() if not address.is_link_local)
        signs.update(str(state) for state in DEVICES.glob("*/ports/*/state") if "ACTIVE" in state.read_text())
    return signs


def _has_its_address(nic: Nic, port: Port) -> bool:
    try:
        gid = ipaddress.IPv6Address(nic.context.query_gid(port.port, port.gid_index).gid)
    except nic.verbs.Error:
        return False
    return str(gid.ipv4_mapped or gid) == port.address
