-- Sessions are kept in two pools, so that losing one logs nobody out. The rest is kept once.
return route.prefix({
  ["session:"] = route.replicate { pools.east, pools.west, repair = true },
}, pools.main)
