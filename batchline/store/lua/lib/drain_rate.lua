-- Stops measuring a queue's drain rate when its backlog has gone. settle.lua measures it.

-- The drain rate outlives a backlog for a while. An overloaded queue empties whenever its items
-- expire, and without a rate it would admit the next flood whole, which would expire in turn.
local function end_backlog(write, state, window, measured)
  if window then write('HDEL', state, 'window') end
  if measured and now - measured > 5000 then write('HDEL', state, 'drain_rate', 'measured') end
end
