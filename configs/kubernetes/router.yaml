# For clients: http://pdmesh:8000/v1
apiVersion: v1
kind: Service
metadata:
  name: pdmesh
spec:
  selector: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For nodes, which join every address that this name has.
apiVersion: v1
kind: Service
metadata:
  name: pdmesh-routers
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a router is not ready until a node has found it
  selector: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: router}
  ports:
    - {name: control, port: 8001, targetPort: control}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdmesh-router
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: router}
    spec:
      terminationGracePeriodSeconds: 80  # SIGTERM drains
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: pdmesh
          image: registry.example.com/pdmesh:0.1.0
          args: [serve, --role=router, --node-id=$(POD_NAME), --advertise=$(POD_IP)]
          envFrom:
            - configMapRef: {name: pdmesh}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PDMESH_API_KEY, valueFrom: {secretKeyRef: {name: pdmesh, key: api-key}}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 8001}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 30}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # the Service goes on sending requests for a moment
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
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
  name: pdmesh-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pdmesh, app.kubernetes.io/component: router}
