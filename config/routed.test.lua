-- shuntly test config/routed.toml config/routed.test.lua

test("a session survives the loss of one pool", function(t)
  t:set("session:1", "ann")
  t:down("east")
  t:expect(t:get("session:1"), "ann")
end)

test("a value written to the gutter hides the older one", function(t)
  t:set("user:1", "old")
  t:down("main")
  t:set("user:1", "new")
  t:expect(t:get("user:1", "gutter"), "new")
  t:up("main")
  t:expect(t:get("user:1"), nil)
end)
