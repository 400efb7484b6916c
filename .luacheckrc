std = "lua54"
max_line_length = 120
exclude_files = { "target" }

-- What shuntly gives a route script, and a file of cases.
read_globals = { "pools", "route", "zone", "log", "counter", "test" }

-- Annotations define those globals, with empty bodies.
files["scripts/shuntly.d.lua"] = {
  globals = { "pools", "route", "zone", "log", "counter", "test" },
  ignore = { "21.", "241" },
}
