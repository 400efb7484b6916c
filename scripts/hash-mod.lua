-- Shards keys over pools by hash modulo their number. Even, but adding a pool moves most keys.
return route.hash { pools.east, pools.west, placement = "modulo" }
