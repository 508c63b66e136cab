-- Writes what need not outlive Redis, and keeps it from the append-only file and the replicas.
--
-- That is all that serves only waiting callers, who get an error when Redis goes away: replies,
-- wake-ups, and the entries, counts and readiness of the live and shadow lanes.
--
-- Redis passes on what XREADGROUP and XCLAIM do, whatever a script asks. So that a copy can replay
-- that, every queue's creation, deletion and claims stay durable. They hold only names and ids.
-- A snapshot holds the volatile keys too, as they were at its moment; presence.lua clears them.

local set_repl, NOWHERE, EVERYWHERE = redis.set_repl, redis.REPL_NONE, redis.REPL_ALL

local function volatile(...)
  set_repl(NOWHERE)
  local reply = call(...)
  set_repl(EVERYWHERE)
  return reply
end

-- Returns the function that writes a queue's entries, counts and readiness.
local function writer_of(queue)
  return string.sub(queue, -11) == ':background' and call or volatile
end
