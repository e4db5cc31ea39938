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
      containers:
        - name: pdmesh
          image: registry.example.com/pdmesh:0.1.0
          args:
            - serve
            - --role=prefill
            - --device=cuda  # `auto` would serve from the CPU if the driver were missing or too old
            - --node-id=$(POD_NAME)
            - --advertise=$(POD_IP)
            - --router=pdmesh-routers:8001
            - --set=scheduler.token_budget=4096
          envFrom:
            - configMapRef: {name: pdmesh}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PDMESH_API_KEY, valueFrom: {secretKeyRef: {name: pdmesh, key: api-key}}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 8001}
            - {name: data, containerPort: 8002}
          # 30 minutes to fetch and load the model.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
              rdma/hca_shared_devices_a: 1  # as your RDMA device plugin names it; without one, delete this line
          # A pod has no ulimit. IPC_LOCK lifts the memlock limit instead, but Kubernetes passes it only to root.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
          volumeMounts:
            - {name: secret, mountPath: /etc/pdmesh, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: secret, secret: {secretName: pdmesh, defaultMode: 0440}}
        - {name: cache, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdmesh-prefill
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: prefill}
