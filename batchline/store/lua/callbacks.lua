-- Forgets the callbacks in `told`, then leases and returns those that are due.

--#include lib/stored_requests.lua

local index = P .. 'callbacks'
for _, id in ipairs(args.told) do
  call('ZREM', index, id)
  call('DEL', P .. 'callback:' .. id)
end

local due = {}
for _, id in ipairs(call('ZRANGE', index, '-inf', now, 'BYSCORE', 'LIMIT', 0, args.most)) do
  -- Unless it has ended, its deadline made it due.
  close_request(id, 'deadline_exceeded')
  local fields = call('HGETALL', P .. 'callback:' .. id)
  if #fields == 0 then
    call('ZREM', index, id)
  else
    call('ZADD', index, now + args.lease, id)
    due[#due + 1] = {id, fields}
  end
end
return due
