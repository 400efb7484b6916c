test("each key is in one pool, and each pool has about half", function(t)
  local east = 0
  for number = 1, 200 do
    local key = "key" .. number
    t:set(key, "1")
    t:expect(t:get(key, "east") == nil, t:get(key, "west") ~= nil)
    east = east + (t:get(key, "east") and 1 or 0)
  end
  t:expect(east > 70 and east < 130, true)
end)
