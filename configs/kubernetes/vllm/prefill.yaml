# vLLM, with a pdmesh node as its sidecar. Use it in place of ../prefill.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdmesh-prefill
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # so that an upgrade needs no spare GPU
  selector:
    matchLabels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: prefill}
      # RoCE needs an address on the NIC inside the pod. For that, name your Multus network:
      # annotations: {k8s.v1.cni.cncf.io/networks: rdma}
    spec:
      terminationGracePeriodSeconds: 80  # SIGTERM drains
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsUser: 0}  # for IPC_LOCK, and so that the node may open the server's sockets
      containers:
        - name: pdmesh
          image: registry.example.com/vllm-pdmesh:0.1.0
          command: [pdmesh]
          args:
            - serve
            - --role=prefill
            - --engine=vllm
            - --upstream=http://127.0.0.1:9000
            - --dtype=auto  # the ConfigMap's goes to the server
            - --node-id=$(POD_NAME)
            - --advertise=$(POD_IP)
            - --router=pdmesh-routers:8001
          envFrom:
            - configMapRef: {name: pdmesh}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PDMESH_API_KEY, valueFrom: {secretKeyRef: {name: pdmesh, key: api-key}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # the image asks for every GPU
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 8001}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secret, mountPath: /etc/pdmesh, readOnly: true}
            - {name: events, mountPath: /run/vllm}
        - name: vllm
          image: registry.example.com/vllm-pdmesh:0.1.0
          command: [vllm]
          args:
            - serve
            - $(PDMESH_MODEL_NAME)
            - --dtype=$(PDMESH_MODEL_DTYPE)
            - --host=127.0.0.1
            - --port=9000
            - --disable-uvicorn-access-log
            - >-
              --kv-transfer-config={"kv_connector": "PdmeshConnector",
              "kv_connector_module_path": "pdmesh.integrations.vllm", "kv_role": "kv_both",
              "kv_load_failure_policy": "recompute", "kv_connector_extra_config": {"listen": "0.0.0.0"}}
            - >-
              --kv-events-config={"enable_kv_cache_events": true,
              "endpoint": "ipc:///run/vllm/events", "replay_endpoint": "ipc:///run/vllm/replay"}
          envFrom:
            - configMapRef: {name: pdmesh}
          env:
            - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          # Both containers get SIGTERM at once. This keeps the server up until the node has drained and gone.
          lifecycle:
            preStop:
              exec: {command: [sh, -c, "while curl -so /dev/null http://127.0.0.1:8000/live; do sleep 1; done"]}
          # 30 minutes to fetch and load the model. The kubelet cannot dial the pod's loopback.
          startupProbe:
            exec: {command: [curl, -sf, "http://127.0.0.1:9000/health"]}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            exec: {command: [curl, -sf, "http://127.0.0.1:9000/health"]}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
              rdma/hca_shared_devices_a: 1  # as your RDMA device plugin names it; without one, delete this line
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: secret, mountPath: /etc/pdmesh, readOnly: true}
            - {name: events, mountPath: /run/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: pdmesh, defaultMode: 0440}}
        - {name: events, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdmesh-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: prefill}
