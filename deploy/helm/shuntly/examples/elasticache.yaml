# Only the proxy, in front of an ElastiCache cluster.
proxy:
  pool: |
    discover = "elasticache+cluster.cfg.example.com:11211"
    warm_for = "10m"
nodes:
  enabled: false
