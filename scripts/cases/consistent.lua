local function home(t, key)
  t:set(key, "1")
  return t:get(key, "main") and "main" or t:get(key, "east") and "east" or "west"
end

test("the pool of double weight has about half the keys", function(t)
  local main = 0
  for number = 1, 200 do
    main = main + (home(t, "key" .. number) == "main" and 1 or 0)
  end
  t:expect(main > 80 and main < 120, true)
end)

test("keys with one tag stay together", function(t)
  for number = 1, 20 do
    t:expect(home(t, "{ann}:" .. number), home(t, "{ann}"))
  end
end)
