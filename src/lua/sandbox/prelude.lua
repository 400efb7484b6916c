-- Removes the unsafe parts of the standard library and guards the rest.
--
-- No hook fires inside a C function, so each call that reaches one is small, or goes through memory
-- once and quickly. Slower ones work in pieces. The guards use only locals, which scripts cannot change.
-- Arguments of a wrong type go on to the C function, for its usual message.
-- luacheck: std lua54, globals string table math utf8 pairs pcall xpcall setmetatable

local host = ...
local check, make_room, rehearse = host.check, host.make_room, host.rehearse
local error, getmetatable, ipairs, next, rawget = error, getmetatable, ipairs, next, rawget
local select, tostring, type = select, tostring, type
local tointeger, maxinteger = math.tointeger, math.maxinteger

-- Bytes or elements that a C function may go through between looks at the clock.
local SMALL = 1024
-- Bytes or elements that a slow one is given at a time.
local PIECE = 8192

for _, name in ipairs { "collectgarbage", "dofile", "load", "loadfile", "print", "warn" } do
  _G[name] = nil
end
string.dump = nil

-- Errors and metatables

local raw_pcall, raw_setmetatable = pcall, setmetatable

local function screen(ok, ...)
  if not ok then host.check_caught((...)) end
  return ok, ...
end

function pcall(...)
  return screen(raw_pcall(...))
end

local function handle(handler, ok, ...)
  if ok then return ok, ... end
  local _, result = screen(raw_pcall(handler, (...)))
  return false, result
end

-- The handler runs after unwinding: Lua would run it with hooks off for the hook's own error.
function xpcall(body, handler, ...)
  if type(handler) ~= "function" then error("bad argument #2 to 'xpcall' (function expected)", 2) end
  return handle(handler, screen(raw_pcall(body, ...)))
end

function setmetatable(t, metatable)
  if type(metatable) == "table" then
    -- Both can run where no hook fires.
    if rawget(metatable, "__gc") ~= nil then error("__gc is not allowed", 2) end
    if rawget(metatable, "__close") ~= nil then error("__close is not allowed", 2) end
    host.metatables[metatable] = true
  end
  return raw_setmetatable(t, metatable)
end

-- Strings

local find, match, gmatch, gsub, rep = string.find, string.match, string.gmatch, string.gsub, string.rep
local raw_gsub = gsub

-- The library builds a string of over SMALL bytes in a buffer, which fails without collecting
-- garbage first. Where the length is known, `make_room` comes first; these functions try again.
local function retrying(name, build)
  return function(...)
    local ok, result, count = raw_pcall(build, ...)
    if not ok then
      if result == "not enough memory" then
        make_room(host.memory)
        return build(...)
      end
      -- Under pcall, Lua knows no name for the function.
      if type(result) == "string" then
        result = raw_gsub(result, "^(bad argument #%d+ to )'%?'", "%1'" .. name .. "'")
      end
      error(result, 0)
    end
    if count then return result, count end
    return result
  end
end

gsub, table.concat = retrying("gsub", gsub), retrying("concat", table.concat)
string.format, string.pack = retrying("format", string.format), retrying("pack", string.pack)
string.char, utf8.char = retrying("char", string.char), retrying("char", utf8.char)

local byte, concat, format, sub, unpack = string.byte, table.concat, string.format, string.sub, table.unpack

local function quoted(s)
  local pieces, from = {}, 1
  while from <= #s do
    -- How a control character is written depends on whether a digit follows.
    local upto = from + PIECE
    local following = byte(s, upto + 1) or 0
    if following >= 48 and following <= 57 then upto = upto + 1 end
    pieces[#pieces + 1] = sub(format("%q", sub(s, from, upto)), from == 1 and 1 or 2, upto < #s and -2 or -1)
    from = upto + 1
  end
  return concat(pieces)
end

-- `%q` takes up to 100 ms a megabyte, so a long string is quoted in pieces and passed to `%s`.
function string.format(template, ...)
  if type(template) ~= "string" or not find(template, "%q", 1, true) then return format(template, ...) end
  local values, index = { ... }, 0
  template = raw_gsub(template, "%%[-+ #%d.]*(.?)()", function(conversion, after)
    if conversion == "%" then return end
    index = index + 1
    local value = values[index]
    if conversion ~= "q" or byte(template, after - 2) ~= 37 or type(value) ~= "string" or #value <= PIECE then
      return
    end
    values[index] = quoted(value)
    return "%s"
  end)
  return format(template, unpack(values, 1, select("#", ...)))
end

-- The string that a C function would see, or nil if it would refuse the value.
local function text(value)
  local kind = type(value)
  if kind == "string" then return value end
  return kind == "number" and tostring(value) or nil
end

-- Likewise for an optional integer.
local function integer(value, default)
  if value == nil then return default end
  return tointeger(value)
end

-- By pattern, the length below which a subject needs no rehearsal.
local safe, remembered = {}, 0

local function is_safe(s, pattern)
  local length = safe[pattern]
  if not length then
    if #pattern > 256 then return false end
    if remembered == 256 then safe, remembered = {}, 0 end
    length = host.safe_length(pattern)
    safe[pattern], remembered = length, remembered + 1
  end
  return #s < length
end

-- Returns true if the search needed a rehearsal.
local function vet(s, pattern, init, most, anchors, replacement)
  s, pattern = text(s), text(pattern)
  if not (s and pattern) or replacement <= 64 and is_safe(s, pattern) then return false end
  init, most = integer(init, 1), integer(most, maxinteger)
  if init and most then
    check()
    rehearse(s, pattern, init, most, anchors, replacement)
  end
  return true
end

local function guarded_find(s, pattern, init, plain)
  local subject, needle, start = text(s), text(pattern), integer(init, 1)
  if subject and needle and start and not is_safe(subject, needle) then
    check()
    if plain or not find(needle, "[%^$*+?.(%[%%%-]") then
      local at = host.find_plain(subject, needle, start)
      if not at then return nil end
      return at, at + #needle - 1
    end
    rehearse(subject, needle, start, 1, true, 0)
  end
  return find(s, pattern, init, plain)
end
string.find = guarded_find

function string.match(s, pattern, init)
  vet(s, pattern, init, 1, true, 0)
  return match(s, pattern, init)
end

function string.gmatch(s, pattern, init)
  local costly = vet(s, pattern, init, nil, false, 0)
  local step = gmatch(s, pattern, init)
  if not costly then return step end
  local done = false
  local function note(...)
    done = ... == nil
    return ...
  end
  -- An exhausted iterator would repeat its last search on every call.
  return function()
    if not done then return note(step()) end
  end
end

function string.gsub(s, pattern, replacement, most)
  vet(s, pattern, 1, most, true, type(replacement) == "string" and #replacement or 0)
  if type(replacement) ~= "function" or type(s) ~= "string" then return gsub(s, pattern, replacement, most) end
  -- A function must not run twice, so room is made as the result grows.
  local size, room = 0, SMALL
  local function counted(piece)
    if type(piece) == "string" then size = size + #piece end
    if size > room then
      room = size * 1.25
      make_room(room)
    end
    return piece
  end
  return raw_gsub(counted(s), pattern, function(...) return counted((replacement(...))) end, most)
end

function string.rep(s, n, separator)
  local piece, count, glue = text(s), tointeger(n), separator == nil and "" or text(separator)
  if piece and count and glue and count > 0 then
    local size = (count + 0.0) * #piece + (count - 1.0) * #glue
    if size == 0 then return "" end
    if size > host.memory then host.out_of_memory() end
    if size > SMALL then make_room(size) end
    -- The library copies once for each repeat, however short the string is.
    if count > 8 * PIECE then
      local blocks = (count - 1) // PIECE
      return rep(rep(piece .. glue, PIECE), blocks) .. rep(piece, count - blocks * PIECE, glue)
    end
  end
  return rep(s, n, separator)
end

-- These build a string as long as their argument.
local lower, upper, reverse = string.lower, string.upper, string.reverse

local function copied(s)
  if type(s) == "string" and #s > SMALL then make_room(#s) end
  return s
end

function string.lower(s) return lower(copied(s)) end
function string.upper(s) return upper(copied(s)) end
function string.reverse(s) return reverse(copied(s)) end

-- A method's subject is known to be a string, which saves the type tests on the commonest calls.
local methods = {}
for name, method in next, string do methods[name] = method end

function methods.find(s, pattern, init, plain)
  if plain and #s <= 255 or #s < (safe[pattern] or 0) then return find(s, pattern, init, plain) end
  return guarded_find(s, pattern, init, plain)
end

function methods.match(s, pattern, init)
  if #s >= (safe[pattern] or 0) then vet(s, pattern, init, 1, true, 0) end
  return match(s, pattern, init)
end

getmetatable("").__index = raw_setmetatable(methods, { __index = string })
getmetatable("").__metatable = false

-- Tables. A length proves nothing: __len can lie, and a sparse table can have a huge border.

local move, sort = table.move, table.sort

local function guarded_move(source, first, last, to, target)
  local from, upto, at = tointeger(first), tointeger(last), tointeger(to)
  if not (from and upto and at) or upto < from or upto - from >= 0 and upto - from < SMALL then
    return move(source, first, last, to, target)
  end
  local span = upto - from
  if span < 0 or at > maxinteger - span then error("bad argument to 'move' (too many elements)", 2) end
  if target == nil then target = source end
  if at > from and at <= upto and target == source then
    for i = span, 0, -1 do target[at + i] = source[from + i] end
  else
    for i = 0, span do target[at + i] = source[from + i] end
  end
  return target
end
table.move = guarded_move

local function length_of(list, caller)
  if type(list) ~= "table" then
    error("bad argument #1 to '" .. caller .. "' (table expected, got " .. type(list) .. ")", 3)
  end
  return tointeger(#list) or error("object length is not an integer", 3)
end

function table.insert(list, ...)
  local size, count = length_of(list, "insert"), select("#", ...)
  if count == 1 then
    list[size + 1] = ...
    return
  end
  if count ~= 2 then error("wrong number of arguments to 'insert'", 2) end
  local at, value = ...
  at = tointeger(at)
  if not at or at < 1 or at - 1 > size then
    error("bad argument #2 to 'insert' (position out of bounds)", 2)
  end
  guarded_move(list, at, size, at + 1)
  list[at] = value
end

function table.remove(list, position)
  local size = length_of(list, "remove")
  local at = integer(position, size)
  if not at or at ~= size and (at < 1 or at - 1 > size) then
    error("bad argument #2 to 'remove' (position out of bounds)", 2)
  end
  local value = list[at]
  if at < size then
    guarded_move(list, at + 1, size, at)
    at = size
  end
  list[at] = nil
  return value
end

function table.concat(list, separator, first, last)
  local size = length_of(list, "concat")
  local from, upto = integer(first, 1), integer(last, size)
  if not (from and upto) then return concat(list, separator, first, last) end
  -- A plain table ends at its first hole; one with __index may never.
  if getmetatable(list) ~= nil then list = guarded_move(list, from, upto, from, {}) end
  if upto - 0.0 - from <= PIECE then return concat(list, separator, from, upto) end
  -- Writing out a number is slow.
  local pieces = {}
  for start = from, upto, PIECE do
    pieces[#pieces + 1] = concat(list, separator, start, upto - 0.0 - start < PIECE and upto or start + PIECE - 1)
  end
  return concat(pieces, separator)
end

local function ascending(a, b)
  return a < b
end

-- Comparing in Lua lets the hook fire.
function table.sort(list, before)
  if type(before) ~= "function" then return sort(list, before == nil and ascending or before) end
  return sort(list, function(a, b) return before(a, b) end)
end

-- Deterministic loading

local loading = false
local raw_pairs, randomseed = pairs, math.randomseed

-- Numbers, then strings, then false and true, then the keys that have no order.
local function ordered_keys(t)
  local keys, strings, others = {}, {}, {}
  for key in next, t do
    local kind = type(key)
    local group = kind == "number" and keys or kind == "string" and strings or others
    if kind ~= "boolean" then group[#group + 1] = key end
  end
  sort(keys, ascending)
  sort(strings, ascending)
  for _, group in ipairs { strings, { false, true }, others } do
    move(group, 1, #group, #keys + 1, keys)
  end
  return keys
end

function pairs(t)
  if not loading then return raw_pairs(t) end
  local step, subject, first = raw_pairs(t)
  if step ~= next or type(subject) ~= "table" then return step, subject, first end
  local keys, index = ordered_keys(subject), 0
  return function()
    while index < #keys do
      index = index + 1
      -- The loop's body may have cleared the field.
      local value = rawget(subject, keys[index])
      if value ~= nil then return keys[index], value end
    end
  end, subject, nil
end

function math.randomseed(...)
  if loading and select("#", ...) == 0 then return randomseed(0) end
  return randomseed(...)
end

return function(on, seed)
  loading = on
  randomseed(seed)
end
