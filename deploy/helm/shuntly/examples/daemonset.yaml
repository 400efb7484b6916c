# A proxy on every node, with a near cache, over two copies of each key on shuntly cache nodes.
proxy:
  kind: DaemonSet
  allow: [10.0.0.0/8]
  settings: |
    read_errors = "miss"
  pool: |
    timeout = "250ms"
    replicas = 2
    warm_for = "10m"
  tables: |
    [pools.near]
    embedded = { memory = "32MiB" }
  routes: |
    local lifetimes = require("lifetimes")

    return route.prefix({
      ["flag:"] = route.near { pools.main, cache = pools.near, ttl = lifetimes.flag },
    }, pools.main)
  modules:
    lifetimes.lua: |
      return { flag = "1s" }
nodes:
  engine: shuntly
