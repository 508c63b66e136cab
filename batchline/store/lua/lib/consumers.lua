-- Takes back the entries of a consumer that restarts, leaves or dies.

--#include lib/entry_state.lua
--#include lib/put_back.lua
--#include lib/queue_names.lua
--#include lib/ready.lua

-- Puts what a consumer has claimed at the front of its queues. If it died, the entries become
-- suspects, unless `blamed` lists the uids of other versions.
local function hand_back(consumer, died, blamed)
  local claimed_from = P .. 'consumer:' .. consumer .. ':held'
  for _, queue in ipairs(call('SMEMBERS', claimed_from)) do
    local stream = stream_of(queue)
    if call('EXISTS', stream) == 1 then
      local pending = call('XPENDING', stream, GROUP, '-', '+', 1000000, consumer)
      for position = #pending, 1, -1 do
        local id = pending[position][1]
        stop_entry(queue, id, died and (not blamed or string.find(blamed, uid_of(queue), 1, true)))
        put_back(stream, {id}, 1)
      end
      call('XGROUP', 'DELCONSUMER', stream, GROUP, consumer)
      if #pending > 0 then mark_ready(queue) end
    end
  end
  call('DEL', claimed_from)
end

-- Deletes a consumer's keys, and hands back its entries.
local function remove_consumer(consumer, died, blamed)
  local key = P .. 'consumer:' .. consumer
  local pool = call('HGET', key, 'pool')
  if pool then
    -- Redis passes on only a command that changes something, and a copy may list the consumer.
    call('HSET', P .. 'pool:' .. pool .. ':waiting', consumer, '')
    call('HDEL', P .. 'pool:' .. pool .. ':waiting', consumer)
  end
  call('DEL', key, key .. ':loaded', P .. 'wake:' .. consumer)
  call('ZREM', P .. 'consumers', consumer)
  hand_back(consumer, died, blamed)
end
