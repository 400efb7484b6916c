# Only the cache nodes, for Pods like deploy/kubernetes/sidecar.yaml.
proxy:
  enabled: false
