# shuntly as a native sidecar (Kubernetes 1.29 or later): it starts before the application and
# stops after it. The servers are those of the Helm release `cache`, in the same namespace.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shuntly-sidecar
data:
  shuntly.toml: |
    threads = 1
    # The kubelet and Prometheus come to the Pod's address, IPv4 or IPv6. Clients come over loopback.
    admin = "[::]:9150"
    buffer_memory = "32MiB"

    [log]
    format = "json"

    [pools.main]
    discover = "dnssrv+_memcache._tcp.cache-shuntly-nodes.${POD_NAMESPACE}.svc"
    timeout = "250ms"
    # When the cache nodes are scaled, moved keys still hit, and no sidecar serves a stale one.
    warm_for = "10m"
---
apiVersion: v1
kind: Pod
metadata:
  name: app
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9150"
spec:
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile: { type: RuntimeDefault }
  initContainers:
    - name: shuntly
      image: shuntly:0.2.0
      restartPolicy: Always
      args: [--config, /etc/shuntly/shuntly.toml]
      env:
        - name: POD_NAMESPACE
          valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
      ports:
        - { name: admin, containerPort: 9150 }
      startupProbe:
        httpGet: { path: /readyz, port: admin }
        periodSeconds: 1
        failureThreshold: 30
      livenessProbe:
        httpGet: { path: /healthz, port: admin }
      resources:
        requests: { cpu: 100m, memory: 32Mi }
        limits: { memory: 128Mi }
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        # A subPath mount would never see the ConfigMap change.
        - { name: config, mountPath: /etc/shuntly, readOnly: true }
  containers:
    # Put your application here, and point its memcached client at 127.0.0.1:11211.
    - name: app
      image: busybox:1.37
      command: [sh, -c, 'while sleep 5; do printf "version\r\nquit\r\n" | nc 127.0.0.1 11211; done']
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
  volumes:
    - name: config
      configMap: { name: shuntly-sidecar }
