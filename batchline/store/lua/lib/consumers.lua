-- Takes back the entries of a consumer that restarts, leaves or dies.

--#include lib/entry_state.lua
--#include lib/put_back.lua
--#include lib/queue_names.lua
--#include lib/ready.lua

-- Puts what a consumer has claimed at the front of its queues. If it died, the entries become
-- suspects, which are claimed one at a time.
local function hand_back(consumer, died)
  local claimed_from = P .. 'consumer:' .. consumer .. ':held'
  for _, queue in ipairs(call('SMEMBERS', claimed_from)) do
    local stream = stream_of(queue)
    if call('EXISTS', stream) == 1 then
      local pending = call('XPENDING', stream, GROUP, '-', '+', 1000000, consumer)
      for position = #pending, 1, -1 do
        local id = pending[position][1]
        local entry = get_entry(queue, id)
        if died then
          entry.suspect = true
          if entry.running then entry.deaths = (entry.deaths or 0) + 1 end
        end
        entry.running = nil
        put_entry(queue, id, entry)
        put_back(stream, {id}, 1)
      end
      call('XGROUP', 'DELCONSUMER', stream, GROUP, consumer)
      if #pending > 0 then mark_ready(queue) end
    end
  end
  call('DEL', claimed_from)
end

-- Deletes a consumer's keys, and hands back its entries.
local function remove_consumer(consumer, died)
  local key = P .. 'consumer:' .. consumer
  local pool = call('HGET', key, 'pool')
  if pool then call('SREM', P .. 'pool:' .. pool .. ':idle', consumer) end
  call('DEL', key, key .. ':loaded', P .. 'wake:' .. consumer)
  call('ZREM', P .. 'consumers', consumer)
  hand_back(consumer, died)
end
