# Only the proxy, in front of an ElastiCache cluster.
proxy:
  pool: |
    discover = "elasticache+cluster.cfg.example.com:11211"
nodes:
  enabled: false
