-- Renews a web process's presence. Returns 0 if it had gone.
--
-- After a restart or a failover it first deletes the volatile queues. They are as some snapshot had
-- them, and their callers have been told of the loss. A web process calls this before it queues more.

--#include lib/delete_queue.lua
--#include lib/volatile.lua

-- Only the append-only file and the replicas keep this key, so a Redis that has it began as a copy.
local mark = P .. 'restored'
if call('SET', mark, 1, 'GET') then
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    if writer_of(queue) == volatile then delete_queue(queue) end
  end
end
volatile('DEL', mark)

return volatile('SET', P .. 'web:' .. args.address, 1, 'PX', args.lease, 'GET') and 1 or 0
