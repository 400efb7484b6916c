-- Shards keys over pools by consistent hashing: adding a pool moves only the keys that it takes.
-- Keys that share a {tag} stay together.
return route.hash { pools.main, pools.east, pools.west, weights = { 2, 1, 1 }, hash_tag = "{}" }
