# Prometheus alert rules: name this file under `rule_files`. docs/operate/observability.md says what to do about each.
#
# A router repeats its nodes' series, so a rule about nodes takes the `max` of each node's copies. A rule about
# requests is evaluated for each daemon on its own.
groups:
  - name: pdmesh
    rules:
      - alert: PdmeshRouterNotReady
        expr: pdmesh_ready{role="router"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} cannot serve requests."

      - alert: PdmeshNodeUnreachable
        expr: max by (model_name, node_id, address) (pdmesh_node_info{state="unreachable"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A router cannot reach the node {{ $labels.node_id }}."

      # Only the node itself can tell, so this one needs the nodes to be scraped.
      - alert: PdmeshNodeNotJoined
        expr: max by (model_name, node_id, address) (pdmesh_routers{state="joined"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node_id }} has joined no router."

      - alert: PdmeshRequestsFailing
        expr: |
          sum by (model_name, instance) (rate(pdmesh_request_errors_total{error!~"InvalidRequest|NotFound|Unauthorized"}[5m]))
            > 0.02 * sum by (model_name, instance) (rate(vllm:request_success_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "At {{ $labels.instance }}, more than one request fails for every 50 that end well."

      - alert: PdmeshHandOffsFailing
        expr: |
          sum by (model_name) (max by (model_name, node_id, address) (rate(pdmesh_requests_total{outcome="recomputed"}[5m])))
            / sum by (model_name) (max by (model_name, node_id, address, outcome) (rate(pdmesh_requests_total{outcome!="local"}[5m])))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of hand-offs end in a recompute."

      - alert: PdmeshLinkDown
        expr: max by (model_name, node_id, address) (pdmesh_links_down) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node_id }} cannot read KV from {{ $value }} of its peers."

      - alert: PdmeshGpuPathFailed
        expr: max by (model_name, node_id, address, transport) (pdmesh_gpu_fault) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On the node {{ $labels.node_id }}, {{ $labels.transport }} cannot reach the GPU directly."

      - alert: PdmeshRequestsDetoured
        expr: max by (model_name, node_id, address, reason) (rate(pdmesh_detours_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on the node {{ $labels.node_id }} keep going round their prefill node: {{ $labels.reason }}."

      - alert: PdmeshTransportFellBack
        expr: max by (model_name, node_id, address) (increase(pdmesh_fallbacks_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node_id }} had to finish loads over TCP."

      - alert: PdmeshLeasesExpiring
        expr: max by (model_name, node_id, address) (rate(pdmesh_leases_ended_total{outcome="expired"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node_id }} holds KV that nobody comes for."

      - alert: PdmeshPoolFull
        expr: |
          max by (model_name, node_id, address) (vllm:kv_cache_usage_perc) > 0.9
            and max by (model_name, node_id, address) (vllm:num_requests_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for blocks on the node {{ $labels.node_id }}."

      - alert: PdmeshNodesIncompatible
        expr: max by (model_name, node_id, address) (pdmesh_refused_peers) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node_id }} cannot exchange KV with some of its peers."

      - alert: PdmeshTierFailing
        expr: max by (model_name, node_id, address, tier) (rate(pdmesh_tier_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of the node {{ $labels.node_id }} keeps failing."

      - alert: PdmeshConnectionsRejected
        expr: |
          max by (model_name, node_id, address) (rate(pdmesh_rejected_total[5m])) > 0.1
            or max by (model_name, node_id, instance) (rate(pdmesh_router_rejected_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Something without the secret keeps dialling {{ $labels.node_id }}."
