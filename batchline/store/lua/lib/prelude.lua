-- Reads the call's arguments and Redis's clock. It runs first in every script.
--
-- ARGV[1] holds the arguments as JSON, and binary values follow it. batchline/store/keys.py lists
-- every key. A script's time goes mostly on its calls to Redis, so it makes as few as it can.

-- The prefix of every key.
local P = 'bl1:'
local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
-- In milliseconds.
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local taken = 1
-- Returns the next binary value of the call.
local function next_value()
  taken = taken + 1
  return ARGV[taken]
end

-- Formats an integer, much faster than Redis does when it is given a Lua number.
local function whole(number) return string.format('%d', number) end
