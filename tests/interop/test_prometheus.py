"""promtool's view of `/metrics`, the alert rules and the dashboard's queries."""

import json
import re

import pytest
import yaml

import pdmesh
from tests.http.calls import fetch
from tests.interop.programs import BEARER, KEY, ROOT, program, run
from tests.mesh.meshes import ask, nodes_of

pytestmark = pytest.mark.interop

ALERTS = ROOT / "configs" / "alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
VARIABLES = {"$model": "sim", "$at": "router", "$__rate_interval": "5m"}
QUERIES = {
    (panel["title"], target["refId"]): re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"])
    for panel in json.loads((ROOT / "configs" / "dashboard.json").read_text())["panels"]
    for target in panel.get("targets", ())
}


@pytest.fixture
async def pages(up):
    """By daemon, the router's first."""
    client = pdmesh.Client(up, api_key=KEY)
    await ask(client, "So that the hand-off has something to show")
    urls = {"router": up} | {
        name: f"http://{node['http']}" for name, node in (await nodes_of(client)).items()
    }
    return {name: (await fetch(url, "/metrics", headers=BEARER))[1] for name, url in urls.items()}


def samples_of(page):
    return dict(line.rsplit(" ", 1) for line in page.splitlines() if line.startswith(("vllm:", "pdmesh_")))


def promtool_agrees(tmp_path, series, **expectations):
    test = {"interval": "1m", "input_series": [{"series": s, "values": v} for s, v in series], **expectations}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    status, said = run(program("promtool"), "test", "rules", tmp_path / "test.yml")
    assert status == 0, said


def test_promtool_accepts_the_metrics(pages):
    for page in pages.values():
        # Its linter keeps colons for recording rules, so it complains of vLLM's names, but of nothing else.
        _, said = run(program("promtool"), "check", "metrics", stdin=page)
        assert all(
            re.fullmatch(r"vllm:\w+ metric names should not contain ':'", s) for s in said.splitlines()
        )
        assert run(program("promtool"), "check", "metrics", stdin=page.replace("vllm:", "vllm_")) == (0, "")


def test_promtool_accepts_the_alerts_and_the_dashboard(tmp_path):
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(QUERIES.values())]
    (tmp_path / "dashboard.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    status, said = run(program("promtool"), "check", "rules", ALERTS, tmp_path / "dashboard.yml")
    assert status == 0, said


def test_every_metric_that_is_used_exists_and_every_one_is_documented(pages):
    def names_in(text):
        return set(re.findall(r"\b(?:vllm:|pdmesh_)\w+", text))

    served = names_in(" ".join(samples_of(pages["router"])))
    used = names_in(" ".join([*QUERIES.values(), *(rule["expr"] for rule in RULES)]))
    assert len(used) > 25
    assert used - served == set()
    families = names_in(" ".join(re.findall(r"^# TYPE .*", "".join(pages.values()), re.M)))
    assert families - names_in((ROOT / "docs/operate/observability.md").read_text()) == set()


def test_the_dashboard_counts_nothing_twice(pages, tmp_path):
    """Every sample of every daemon grows by 1 a second. The mesh has two nodes and one router."""
    series = [
        (name.replace("{", f'{{instance="{daemon}",', 1), "0+60x10")
        for daemon, page in pages.items()
        for name in samples_of(page)
    ]
    expected = {
        ("Tokens per second", "B"): 1,
        ("Answers ended", "A"): 3,  # reasons
        ("Outcomes", "A"): 2 * 3,
        ("KV read", "A"): 2 * 5,  # transports, and staged RDMA
        ("Preemptions", "A"): 2,
    }
    checks = [
        {
            "expr": f"round(sum({QUERIES[key]}))",
            "eval_time": "10m",
            "exp_samples": [{"labels": "{}", "value": n}],
        }
        for key, n in expected.items()
    ]
    promtool_agrees(tmp_path, series, promql_expr_test=checks)


GROWING, STILL = "0+60x40", "0x40"
SYMPTOMS = {
    "PdmeshRouterNotReady": {'pdmesh_ready{role="router"}': ("0x40", "1x40")},
    "PdmeshNodeUnreachable": {'pdmesh_node_info{state="unreachable"}': ("1x40", "_")},
    "PdmeshNodeNotJoined": {'pdmesh_routers{state="joined"}': ("0x40", "1x40")},
    "PdmeshRequestsFailing": {
        'pdmesh_request_errors_total{error="Timeout"}': (GROWING, STILL),
        'pdmesh_request_errors_total{error="InvalidRequest"}': (GROWING, GROWING),
        "vllm:request_success_total": (GROWING, GROWING),
    },
    "PdmeshHandOffsFailing": {
        'pdmesh_requests_total{outcome="recomputed"}': (GROWING, STILL),
        'pdmesh_requests_total{outcome="split"}': (GROWING, GROWING),
    },
    "PdmeshLinkDown": {"pdmesh_links_down": ("1x40", STILL)},
    "PdmeshGpuPathFailed": {'pdmesh_gpu_fault{transport="rdma"}': ("1x40", STILL)},
    "PdmeshRequestsDetoured": {'pdmesh_detours_total{reason="slow_link"}': (GROWING, STILL)},
    "PdmeshTransportFellBack": {"pdmesh_fallbacks_total": (GROWING, STILL)},
    "PdmeshLeasesExpiring": {'pdmesh_leases_ended_total{outcome="expired"}': (GROWING, STILL)},
    "PdmeshPoolFull": {
        "vllm:kv_cache_usage_perc": ("1x40", "1x40"),
        "vllm:num_requests_waiting": ("1x40", STILL),
    },
    "PdmeshNodesIncompatible": {"pdmesh_refused_peers": ("1x40", STILL)},
    "PdmeshTierFailing": {"pdmesh_tier_errors_total": (GROWING, STILL)},
    "PdmeshConnectionsRejected": {
        "pdmesh_rejected_total": (GROWING, STILL),
        "pdmesh_router_rejected_total": (STILL, STILL),
    },
}


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_an_alert_fires_on_its_symptom_and_not_without(alert, tmp_path):
    for which, firing in enumerate(([{"labels": f'{{alertname="{alert}"}}', "value": 1}], [])):
        series = [(name, values[which]) for name, values in SYMPTOMS[alert].items()]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        promtool_agrees(
            tmp_path, series, promql_expr_test=[{"expr": query, "eval_time": "40m", "exp_samples": firing}]
        )
