-- Moves to a new pool without a cold start. Once the hit ratio is level, return `pools.new` alone.
return route.warm { pools.new, from = pools.old }
