-- Lists a queue in its pool's ready set, where claim.lua looks for work.

--#include lib/queue_names.lua
--#include lib/volatile.lua
--#include lib/wake.lua

-- Lists the queue and wakes a consumer. `turn` is the queue's virtual time: the lowest goes first.
local function offer(queue, pool, turn)
  writer_of(queue)('ZADD', ready_of(pool, queue), 'NX', turn or '0', queue)
  wake_one(pool, queue)
end

-- Offers the queue to the pool that its state names, unless the queue has been deleted.
local function mark_ready(queue)
  local state = call('HMGET', stream_of(queue) .. ':state', 'pool', 'turn')
  if state[1] then offer(queue, state[1], state[2]) end
end

-- Assigns the queue to a pool, and takes it out of the old pool's ready set.
local function set_pool(queue, pool)
  local state = stream_of(queue) .. ':state'
  local old = call('HGET', state, 'pool')
  if old == pool then return end
  if old then call('ZREM', ready_of(old, queue), queue) end
  call('HSET', state, 'pool', pool)
end
