"""Plans, as pages for a terminal."""

import dataclasses
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pdmesh.cli.terminal import printable, size
from pdmesh.config import Config
from pdmesh.planner.costs import Costs
from pdmesh.planner.hits import ROOM_FOR_EVERYTHING, Hits
from pdmesh.planner.mesh import Fleet
from pdmesh.planner.plan import Plan
from pdmesh.planner.search import Search

BAR_WIDTH = 20  # characters
MAX_ROWS = 16

Page = list[str | Text | Table]


def show(page: Page) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for part in page:
        console.print(part)


def name(fleet: Fleet | Plan) -> str:
    return " + ".join(f"{count:,} {role}" for role in Fleet._fields if (count := getattr(fleet, role)))


def assumed(config: Config, costs: Costs) -> dict[str, Any]:
    return {
        "costs": costs.source,
        "blocks": None if _is_unlimited(config) else config.cache.blocks,
        "block_size": config.cache.block_size,
        "policy": config.routing.policy,
        "kv_bytes_per_token": costs.token_bytes,
        "link_gbit": costs.link_gbit,
    }


def assumptions(config: Config, costs: Costs, *, links: bool) -> Text:
    blocks = "unlimited" if _is_unlimited(config) else f"{config.cache.blocks:,}"
    lines = [
        f"A simulation, at {costs.source}.",
        f"Each node has {blocks} blocks of {config.cache.block_size:,} tokens; "
        f"the policy is {config.routing.policy}.",
    ]
    if links:
        lines.append(f"A token has {size(costs.token_bytes)} of KV; links carry {costs.link_gbit:g} Gbit/s.")
    return Text(printable("\n".join(lines)), "dim")


def plan_page(plan: Plan) -> Page:
    times = _table("ms", "p50", "p99", "max")
    for label, spread in (("First token", plan.ttft_ms), ("Gap between tokens", plan.gap_ms)):
        if spread:
            times.add_row(label, *(f"{value:,.1f}" for value in dataclasses.astuple(spread)))
    loads = _table("Nodes", "Busy", "The busiest", "Link load", "The highest")
    for role, busy in plan.busy.items():
        shares = (*dataclasses.astuple(busy), *dataclasses.astuple(plan.link_load[role]))
        loads.add_row(role, *(f"{share:.1%}" for share in shares))
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in plan.outcomes.items())
    return [
        f"{name(plan)}: {plan.requests:,} requests in {plan.seconds:,.1f} s, {plan.failed:,} refused; "
        f"{plan.prompt_tokens:,} tokens in, {plan.output_tokens:,} out\n",
        *(times, "", loads, ""),
        f"Throughput: {plan.requests_per_second:,.2f} requests/s, "
        f"{plan.output_tokens_per_second:,.1f} output tokens/s",
        f"Goodput:    {plan.goodput_per_second:,.2f} requests/s; {plan.met_slo:,} of {plan.requests:,} had "
        f"their first token within {plan.slo.ttft_ms:g} ms and a p99 gap within {plan.slo.gap_ms:g} ms",
        f"Hit rate:   {plan.hit_rate:.4f} ({plan.cached_tokens:,} tokens), "
        f"with {plan.peer_fetches:,} prefixes fetched from peers",
        f"Hand-offs:  {outcomes}; {size(plan.kv_bytes)} of KV moved; {plan.preemptions:,} preemptions",
        *_refusals(plan.errors),
    ]


def search_page(search: Search) -> Page:
    plans = [*search.splits, search.unsplit]
    most = max(plan.goodput_per_second for plan in plans) or 1.0
    block = "█" if Console().encoding.startswith("utf") else "#"
    table = _table("Prefill + decode", "TTFT p99", "Gap p99", "In SLO", "Goodput/s")
    table.add_column(no_wrap=True)
    for plan in plans:
        table.add_row(
            "not split" if plan.both else f"{plan.prefill:,} + {plan.decode:,}",
            *(f"{spread.p99:,.0f} ms" if spread else "" for spread in (plan.ttft_ms, plan.gap_ms)),
            f"{plan.met_slo / plan.requests:.1%}",
            f"{plan.goodput_per_second:,.2f}",
            block * round(BAR_WIDTH * plan.goodput_per_second / most),
            style="bold" if plan is search.best else None,
        )
    return [table, "", Text(_verdict(search), "bold"), "", *plan_page(search.best)]


def hits_page(hits: Hits) -> Page:
    page: Page = [
        f"{hits.requests:,} requests, {hits.failed:,} refused; {hits.prompt_tokens:,} prompt tokens",
        f"Hit rate: {hits.hit_rate:.4f} ({hits.cached_tokens:,} cached tokens)",
        *_refusals(hits.errors),
    ]
    if len(hits.nodes) > 1:
        page.append(f"The busiest of {len(hits.nodes):,} nodes computed {hits.busiest:.2f} times the mean")
    if 1 < len(hits.nodes) <= MAX_ROWS:
        table = _table("Node", "Requests", "Tokens computed")
        for number, share in enumerate(hits.nodes):
            table.add_row(str(number), f"{share.requests:,}", f"{share.computed_tokens:,}")
        page += ["", table]
    return page


def _verdict(search: Search) -> str:
    split, unsplit = search.best_split, search.unsplit
    if not search.best.met_slo:
        return "No request meets the SLO, split or not."
    if not split:
        return "One device cannot be split."
    if split.met_slo > unsplit.met_slo:
        return (
            f"The best split is {name(split)}: {split.met_slo:,} requests meet the SLO, "
            f"against {unsplit.met_slo:,} unsplit."
        )
    return (
        f"Not splitting is {'better' if split.met_slo < unsplit.met_slo else 'as good'}: {unsplit.met_slo:,} "
        f"requests meet the SLO, against {split.met_slo:,} with the best split, {name(split)}."
    )


def _refusals(errors: dict[str, int]) -> Page:
    return [Text(f"{count:,} refused with {error}", "red") for error, count in errors.items()]


def _table(first: str, *numbers: str) -> Table:
    return Table(first, *(Column(each, justify="right") for each in numbers), box=None, pad_edge=False)


def _is_unlimited(config: Config) -> bool:
    return config.cache.blocks == ROOM_FOR_EVERYTHING // config.cache.block_size
