-- Reports on a stored request, after closing it if it is cancelled or overdue.
--
-- Returns {open items, milliseconds left, size in bytes}, or nil if the owner has no such request.
-- While items are open, a `watcher` is registered to hear of the end, and gets 0 as the size.

--#include lib/stored_requests.lua

local key = P .. 'request:' .. args.id
local request = call('HMGET', key, 'owner', 'deadline')
if request[1] ~= args.owner then return nil end

local left = request[2] - now
if left <= 0 then
  close_request(args.id, 'deadline_exceeded')
elseif args.cancel then
  close_request(args.id, 'cancelled')
end
local open = tonumber(call('HGET', key, 'open'))
if open > 0 and args.watcher then
  call('SADD', key .. ':watchers', args.watcher)
  call('PEXPIRE', key .. ':watchers', 10000)
  return {open, left, 0}
end
local size = 0
for _, field in ipairs(call('HKEYS', key)) do size = size + call('HSTRLEN', key, field) end
return {open, left, size}
