-- While keys are renamed from "user:" to "account:", a read of the new name falls back to the old.
local fallbacks = counter("old_name_reads")

local renamed = route.custom(function(req)
  local old_key = "user:" .. req.key:sub(#"account:" + 1)
  if req.class ~= "read" then
    -- Or the old value would show again when the new one is gone.
    pools.main:send(req:with { command = "delete", key = old_key })
    return pools.main
  end
  local reply = pools.main:send(req)
  if reply.status ~= "miss" then
    return reply
  end
  fallbacks:add()
  return pools.main:send(req:with { key = old_key })
end)

return route.prefix({ ["account:"] = renamed }, pools.main)
