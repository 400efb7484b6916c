-- One copy per zone. Reads go to the pool whose `zone` is the proxy's own; writes go to both.
-- Every proxy must list the pools in the same order, since the first decides add, cas and incr.
return route.replicate { pools.east, pools.west }
