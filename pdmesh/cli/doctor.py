"""`pdmesh doctor`."""

import asyncio
import json
import sys
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdmesh.cli.settings import SECRET_FILE, TRANSPORT, as_json, configured
from pdmesh.config import Config
from pdmesh.connector.causes import path_name
from pdmesh.errors import Error
from pdmesh.launch.logs import one_line

if TYPE_CHECKING:
    import torch

    from pdmesh.launch.doctor import Finding

TRIAL_BYTES = 128 << 20
TRIAL_PIECE_BYTES = 32 << 10


@click.command()
@click.option("--peer", metavar="URL", help="Test the way to a daemon's URL, or to any control address.")
@click.option(
    "--device", default="cpu", show_default=True, metavar="DEVICE", help="Test with a pool on cuda or cuda:N."
)
@configured([TRANSPORT, SECRET_FILE])
@as_json
def doctor(config: Config, peer: str | None, device: str, as_json: bool) -> None:
    """Show this machine's transports, and how to get the rest.

    With --peer, it dials each port of a running daemon and reads one block over each transport. To a
    bare connector, such as a vLLM worker's, it makes each link. The exit status is then 1 if a reader on this
    machine could not work with that peer. Of a node beside vLLM or SGLang, or of a router with such nodes, it
    shows each server and what it lacks.

    With --device and no peer, it moves KV between two processes on that GPU, over ipc and RDMA, and shows the
    speeds beside a plain copy. That takes about 2 GiB of the GPU's memory.
    """
    from pdmesh.data.device import choose_device, is_gpu
    from pdmesh.launch.doctor import examine
    from pdmesh.launch.doctor_peer import examine_peer

    chosen = choose_device(device, "--device")
    groups = examine() if peer is None else asyncio.run(examine_peer(peer, config, chosen))
    if peer is None and is_gpu(chosen):
        groups["gpu"] = asyncio.run(_examine_gpu(config, chosen))
        groups["transports"]["ipc"] = groups["gpu"].pop("ipc")
    working = [name for name, finding in groups.get("transports", {}).items() if finding.ok]
    usable = [name for name in working if config.transfer.transport in ("auto", name)]
    reader = "A connector" if "connector" in groups else "A node"
    if peer is None:
        ok, verdict = True, f"Between two nodes on this machine, --transport auto tries {working[0]} first."
    elif not all(finding.ok for finding in groups["ports"].values()):
        ok, verdict = False, "A daemon on this machine could not reach it."
    elif "server" in groups:
        ok = groups["server"]["server"].ok
        verdict = (
            "Its server moves the KV, so no transport was tried." if ok else "Its server does not answer."
        )
    elif "transports" not in groups:
        ok, verdict = True, "A router holds no KV. To test the transports, name a node."
    elif usable:
        path = path_name(usable[0], staged=not all(each.ok for each in groups.get("gpu", {}).values()))
        ok, verdict = True, f"{reader} on this machine would read from it over {path}."
    else:
        ok, verdict = False, f"{reader} on this machine could not read from it over any transport."
    if as_json:
        found = {group: {name: each._asdict() for name, each in groups[group].items()} for group in groups}
        click.echo(json.dumps(found, indent=2))
    else:
        Console().print(_table(groups), Text(verdict))
    if not ok:
        sys.exit(1)


async def _examine_gpu(config: Config, device: "torch.device") -> dict[str, "Finding"]:
    """A short `bench transfer`, over the two transports that can reach a GPU."""
    from pdmesh.bench.link.reader import local_owner, measure
    from pdmesh.launch.doctor import Finding, gpudirect

    transfer = replace(config.transfer, transport="auto", force_staging=False, gather_mib=0)
    try:
        async with local_owner(transfer, device=device) as owner:
            result = await measure(
                owner,
                transfer,
                TRIAL_BYTES,
                TRIAL_PIECE_BYTES,
                3,
                lambda: None,
                device=device,
                transports=("ipc", "rdma"),
                with_limits=False,
            )
    except Error as error:
        return dict.fromkeys(("ipc", "gpudirect"), Finding(False, "the trial failed", error.message))
    found = {name: Finding(False, "not available", why) for name, why in result.skipped.items()}
    for row in result.rows:
        speed = f"{row.gb_per_second:.1f} GB/s between two processes on {device}, bytes checked"
        fault = result.gpu_faults.get("rdma", "")
        found[row.transport] = (
            Finding(True, speed) if row.transport == "ipc" else gpudirect(speed, fault, staged=row.staged)
        )
    copy = Finding(True, f"{result.device_copy_gb_per_second:.1f} GB/s for a plain copy within {device}")
    return {"ipc": found["ipc"], "gpudirect": found["rdma"], "copy": copy}


def _table(groups: dict[str, dict[str, "Finding"]]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for width in (max(10, *(len(name) for name in groups.get("servers", [""]))), 3, None):
        table.add_column(width=width, overflow="fold")
    for group, findings in groups.items():
        for name, finding in findings.items():
            label = one_line(name) if group == "servers" else name.replace("_", " ")
            detail = Text(one_line(finding.detail))
            if finding.fix:
                detail.append(f"\n{one_line(finding.fix)}", "dim")
            verdict = Text("yes", "green") if finding.ok else Text("no", "yellow")
            table.add_row(Text(label, "bold"), verdict, detail)
        table.add_row()
    return table
