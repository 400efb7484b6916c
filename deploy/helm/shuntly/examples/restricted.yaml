# Only the application may use the cache, and only Prometheus may see the admin port.
networkPolicy:
  enabled: true
  clients:
    - podSelector:
        matchLabels: { app: web }
  monitoring:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
proxy:
  pool: |
    timeout = "250ms"
    replicas = 2
    warm_for = "10m"
