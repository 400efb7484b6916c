-- Stop cache-a to see its keys go to the gutter, and start it to see them return.
return route.failover { pools.main, route.ttl { pools.gutter, max = "60s" } }
