"""`pdmesh plan`."""

import dataclasses
import functools
import gc
import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pdmesh.cli.bench.options import FACTOR, slo_options, trace_options
from pdmesh.cli.bench.progress import progress_bar
from pdmesh.cli.output import OUTPUT, save
from pdmesh.cli.settings import Flag, configured
from pdmesh.cli.terminal import Reporter
from pdmesh.config import Config
from pdmesh.config.schema import pair_counts

if TYPE_CHECKING:
    from pdmesh.planner.mesh import Fleet
    from pdmesh.planner.plan import Plan

MAX_COUNT = 10_000
NODES = click.IntRange(0, MAX_COUNT)
FLAGS = (
    Flag("model", "sim.model_config", "For its KV's size: a hub name, a folder or a config.json.", "NAME"),
    Flag("dtype", "model.dtype", "The KV's dtype. auto is the model's."),
)


@click.command(context_settings={"show_default": True})
@click.option("--prefill", type=NODES, metavar="N", help="Prefill nodes.  [default: 1, or 0 with --both]")
@click.option("--decode", type=NODES, metavar="N", help="Decode nodes.  [default: 1, or 0 with --both]")
@click.option("--both", type=NODES, metavar="N", help="Nodes that do both.")
@click.option(
    "--devices", type=click.IntRange(1, MAX_COUNT), metavar="N", help="Find the best split of N nodes."
)
@click.option("--cache-only", is_flag=True, help="Take requests one at a time, and report hits alone.")
@click.option("--profile", metavar="FILE", help="From `pdmesh bench profile`.  [default: the sim.* keys]")
@click.option(
    "--link-gbit", type=FACTOR, help="Each node's link, in Gbit/s.  [default: the profile's, or 100]"
)
@slo_options
@trace_options
@click.option(
    "--copies",
    type=click.IntRange(1, MAX_COUNT),
    default=1,
    metavar="N",
    help="Overlay N copies of the trace.",
)
@click.option("--chart", type=OUTPUT, metavar="FILE.svg", help="With --devices: goodput against the split.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@configured(FLAGS)
def plan(
    config: Config,
    trace: str,
    prefill: int | None,
    decode: int | None,
    both: int | None,
    devices: int | None,
    cache_only: bool,
    profile: str | None,
    link_gbit: float | None,
    slo_ttft_ms: float,
    slo_gap_ms: float,
    speed: float,
    input_scale: float,
    output_scale: float,
    requests: int | None,
    copies: int,
    chart: Path | None,
    as_json: bool,
) -> None:
    """Predict how a fleet serves a trace, or find the best split.

    TRACE is Mooncake's JSON lines or Azure's CSV, or - for standard input. The real scheduler, cache and
    placement run in virtual time, under the cache.*, scheduler.* and routing.* settings. It is quickest with
    large blocks: --set cache.block_size=512.
    """
    counted = (prefill, decode, both) != (None, None, None)
    if devices and counted:
        raise click.UsageError("--devices chooses the split, so it takes no --prefill, --decode or --both.")
    if chart and (cache_only or not devices):
        raise click.UsageError("--chart draws a search, so it needs --devices and no --cache-only.")

    from pdmesh.cli import plan_report
    from pdmesh.planner import plan as planning
    from pdmesh.planner.chart import svg
    from pdmesh.planner.costs import POOL_TOKENS, ProfileCosts, SimCosts
    from pdmesh.planner.hits import ROOM_FOR_EVERYTHING, hits
    from pdmesh.planner.mesh import Fleet
    from pdmesh.planner.profile import read_profile
    from pdmesh.planner.search import search
    from pdmesh.planner.slo import Slo
    from pdmesh.planner.traces import read_trace, scaled
    from pdmesh.planner.workload import Workload

    reporter = Reporter()
    costs = SimCosts(config) if profile is None else ProfileCosts(read_profile(profile))
    costs.link_gbit = link_gbit or costs.link_gbit
    config = planning.sized(config, costs, ROOM_FOR_EVERYTHING if cache_only else POOL_TOKENS)
    if profile is not None and config.sim != Config().sim:
        reporter.say("The profile gives the costs, so --model and the sim.* keys are ignored.", "yellow")
    if config.cache.host_blocks or config.cache.disk_path or config.cache.store_url:
        reporter.say("A plan has no host, disk or store tier, so it understates the hits.", "yellow")
    entries = itertools.islice(read_trace(trace), requests)
    workload = Workload(
        scaled(entries, speed=speed, input_scale=input_scale, output_scale=output_scale), copies
    )

    def run(fleet: "Fleet") -> "Plan":
        if devices:
            reporter.progress("planning", plan_report.name(fleet))
        with progress_bar(plan_report.name(fleet), len(workload)) as advance:
            return planning.plan(workload, fleet, config, costs, Slo(slo_ttft_ms, slo_gap_ms), advance)

    # A plan makes few cycles, and the cost of looking for them would grow with the fleet.
    click.get_current_context().call_on_close(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    report: dict[str, Any]
    if cache_only:
        nodes = devices or (prefill or 0) + (both or 0) or decode or (0 if counted else 1)
        with progress_bar("Requests", len(workload)) as advance:
            found = hits(workload, nodes, config, costs, advance)
        report, shown = dataclasses.asdict(found), plan_report.hits_page(found)
    elif devices:
        result = search(devices, run)
        tried = [dataclasses.asdict(each) for each in (*result.splits, result.unsplit)]
        report = dataclasses.asdict(result.best) | {
            "split": result.best is not result.unsplit,
            "tried": tried,
        }
        shown = plan_report.search_page(result)
    else:
        prefill, decode = pair_counts(prefill, decode, both or 0)
        planned = run(Fleet(prefill, decode, both or 0))
        report, shown = dataclasses.asdict(planned), plan_report.plan_page(planned)
    if as_json:
        click.echo(json.dumps(report | {"assumed": plan_report.assumed(config, costs)}, indent=2))
    else:
        plan_report.show([*shown, "", plan_report.assumptions(config, costs, links=not cache_only)])
    if chart:
        save(chart, svg(result))
