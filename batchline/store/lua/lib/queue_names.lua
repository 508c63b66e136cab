-- Builds the names of a queue's keys. A queue is called `uid:lane`.

-- The one consumer group of every queue's stream.
local GROUP = 'workers'

local function stream_of(queue) return P .. 'queue:' .. queue end

local function uid_of(queue) return string.match(queue, '^[^:]*') end

-- Returns the key of the pool's ready set for this queue's lane.
local function ready_of(pool, queue)
  return P .. 'pool:' .. pool .. ':ready:' .. string.match(queue, '[^:]*$')
end
