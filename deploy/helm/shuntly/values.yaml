image:
  # Build it with tools/release or deploy/Dockerfile, and push it to a registry that the cluster can reach.
  repository: shuntly
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
clusterDomain: cluster.local
# Where shuntly listens. "::" takes IPv4 and IPv6; use 0.0.0.0 on a kernel booted without IPv6.
listenHost: "::"

proxy:
  # False leaves only the cache nodes, for applications that run shuntly as a sidecar.
  enabled: true
  # Deployment, or DaemonSet for one proxy on each node that serves only that node's Pods.
  kind: Deployment
  replicas: 2
  threads: 2
  # Seconds that a stopping proxy still accepts, while the Service drops it.
  shutdownDelay: 5
  # Of the Service. PreferDualStack gives it an address of each family; list both in `allow`.
  ipFamilyPolicy: SingleStack
  # Networks that may connect. Empty allows all.
  allow: []
  # TOML for the top of the file, such as `read_errors = "miss"`.
  settings: ""
  # TOML for [pools.main], the pool of the cache nodes. Keep `warm_for`: without it, proxies
  # that learn of a change of nodes at different times can serve stale values.
  pool: |
    timeout = "250ms"
    warm_for = "10m"
  # TOML for the end of the file: more [pools.NAME] and [[listen]] tables, or [limits].
  tables: ""
  # The route script. Needed when there are several pools.
  routes: ""
  # Modules for the script to `require`, by file name.
  modules: {}
  env: []
  # For Secrets that hold certificates or users.
  volumes: []
  volumeMounts: []
  resources:
    requests: { cpu: 250m, memory: 64Mi }
    limits: { memory: 384Mi }
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9150"
  nodeSelector: {}
  tolerations: []
  affinity: {}

nodes:
  # False leaves only the proxy. Give `servers` or `discover` in proxy.pool.
  enabled: true
  # memcached, or shuntly for its embedded store.
  engine: memcached
  memcachedImage: memcached:1.6-alpine
  replicas: 3
  threads: 2
  # MiB for items on each node.
  memory: 256
  # With `replicas` over 1 in proxy.pool, a new memcached Pod is not ready until the proxies have
  # refilled it, for this many seconds at most. Its image needs sh, timeout and wget. 0 does not wait.
  refillSeconds: 1800
  # With the engine shuntly, a volume on which each node keeps its items over a restart.
  volume:
    # Such as 12Gi; empty for none. It must hold `disk`, or else `memory`, with a tenth to spare.
    size: ""
    storageClass: ""
    # Such as 10GiB, for items that are evicted from memory.
    disk: ""
    # How long a node may take to save its items.
    stopSeconds: 120
  # Default: `memory`, a quarter more and 192 MiB, as both request and limit.
  resources: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Who may connect to these Pods. Each list holds NetworkPolicy peers, and an empty one admits nobody.
networkPolicy:
  enabled: false
  # To the proxies' port 11211. This default is every Pod in the namespace.
  clients:
    - podSelector: {}
  # More ports for those clients, if proxy.tables has listeners: [{ port: 11212, protocol: UDP }]
  ports: []
  # Straight to the cache nodes, which the chart's own proxies always may.
  sidecars: []
  # To the admin port, 9150.
  monitoring: []
