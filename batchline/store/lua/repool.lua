-- Offers the items that wait in these queues to another pool.

--#include lib/ready.lua

for _, queue in ipairs(args.queues) do
  if call('SISMEMBER', P .. 'queues', queue) == 1 then
    set_pool(queue, args.pool)
    mark_ready(queue)
  end
end
