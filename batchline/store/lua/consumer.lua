-- Registers a consumer, renews its lease, records which versions it has loaded, wakes it, or
-- removes it.

--#include lib/consumers.lua
--#include lib/wake.lua

local key = P .. 'consumer:' .. args.consumer

if args.action == 'register' then
  hand_back(args.consumer, false)
  call('DEL', key .. ':loaded')
  call('HSET', key, 'pool', args.pool)
elseif args.action == 'leave' then
  return remove_consumer(args.consumer, args.died, args.blamed)
end
if call('EXISTS', key) == 0 then return end

if args.action == 'wake' then wake(args.consumer) end
if args.lease then call('ZADD', P .. 'consumers', now + args.lease, args.consumer) end
if args.report then call('HSET', key, 'report', args.report) end
if args.loaded then
  for uid, capacity in pairs(args.loaded) do
    if capacity > 0 then
      call('HSET', key .. ':loaded', uid, capacity)
    else
      call('HDEL', key .. ':loaded', uid)
    end
  end
  wake(args.consumer)
end
