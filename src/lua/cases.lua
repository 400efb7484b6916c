-- Builds the `t` that each case of `shuntly test` is given.

local function show(value)
  return type(value) == "string" and ("%q"):format(value) or tostring(value)
end

return function(case, subject)
  local t = {}

  function t.send(_, fields)
    local request = {}
    for name, value in pairs(fields) do
      request[name] = value
    end
    request.listener, request.pool = nil, nil
    return subject:send(request, fields.listener, fields.pool)
  end

  function t:get(key, pool)
    return self:send { command = "get", key = key, pool = pool }.value
  end

  function t:set(key, value, pool)
    return self:send { command = "set", key = key, value = value, pool = pool }.ok
  end

  function t:delete(key, pool)
    return self:send { command = "delete", key = key, pool = pool }.ok
  end

  function t.ttl(_, key, pool)
    return subject:ttl({ key = key }, pool)
  end

  function t.advance(_, duration)
    subject:advance(duration)
  end

  function t.down(_, target)
    subject:set_up(target, false)
  end

  function t.up(_, target)
    subject:set_up(target, true)
  end

  function t.expect(_, actual, expected)
    if actual ~= expected then
      error(("expected %s, got %s"):format(show(expected), show(actual)), 2)
    end
  end

  case(t)
end
