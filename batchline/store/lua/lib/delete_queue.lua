-- Deletes a queue, with whatever it holds.

--#include lib/queue_names.lua

local function delete_queue(queue)
  local stream = stream_of(queue)
  local pool = call('HGET', stream .. ':state', 'pool')
  if pool then
    -- Redis passes on only a command that changes something, and a copy may list the queue.
    call('ZADD', ready_of(pool, queue), 0, queue)
    call('ZREM', ready_of(pool, queue), queue)
  end
  call('DEL', stream, stream .. ':state', stream .. ':entries', stream .. ':returned')
  call('SREM', P .. 'queues', queue)
end
