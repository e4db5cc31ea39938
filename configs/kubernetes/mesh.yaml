# What all the daemons share. They also need the Secret `pdmesh`: docs/operate/deploy.md makes it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pdmesh
data:
  PDMESH_MODEL_NAME: HuggingFaceTB/SmolLM2-135M-Instruct
  PDMESH_MODEL_DTYPE: bfloat16
  PDMESH_NODE_HOST: 0.0.0.0
  PDMESH_NODE_DRAIN_SECONDS: "60"  # keep each terminationGracePeriodSeconds 20 s above this
  PDMESH_SECRET_FILE: /etc/pdmesh/secret
  PDMESH_LOG_FORMAT: json
---
# KV travels unencrypted, so only the mesh's own pods may reach the control and data ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pdmesh
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: pdmesh}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: pdmesh}
