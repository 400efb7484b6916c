-- While a server of `main` is down, its keys live in a small spare pool, for a minute at most.
return route.failover { pools.main, route.ttl { pools.gutter, max = "60s" } }
