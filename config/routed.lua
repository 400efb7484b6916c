-- While a server of `main` is down, its keys live in the gutter for up to a minute.
local main = route.failover { pools.main, route.ttl { pools.gutter, max = "60s" } }

return route.prefix({
  -- Sessions survive the loss of either pool.
  ["session:"] = route.replicate { pools.east, pools.west },
  -- When a page is missing, one client renders it and the others wait for that.
  ["page:"] = route.lease { main, wait = "200ms" },
  -- Feature flags are read all the time, so they are served from this process.
  ["flag:"] = route.near { main, cache = pools.near, ttl = "1s" },
}, main)
