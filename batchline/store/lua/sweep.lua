-- One short pass of upkeep. Any process may run it; a lease keeps the pace the same for many.

if not call('SET', P .. 'sweeping', 1, 'NX', 'PX', args.interval) then return {} end

local dead = args.recover and call('ZRANGE', P .. 'consumers', '-inf', now, 'BYSCORE') or {}
for _, consumer in ipairs(dead) do remove_consumer(consumer, true) end

local budget = 2000
for _, queue in ipairs(call('SRANDMEMBER', P .. 'queues', 500)) do
  local stream = stream_of(queue)
  while budget > 0 do
    local head = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    local entry = head and get_entry(queue, head[1])
    if not entry or entry.since + entry.timeout > now then break end
    if entry.stored then close_request(entry.stored, 'deadline_exceeded') end
    drop_entry(queue, head[1])
    budget = budget - 1
  end

  local state = call('HMGET', stream .. ':state', 'items', 'pool', 'used')
  if (tonumber(state[1]) or 0) == 0 and now - (state[3] or 0) > args.idle then
    if state[2] then call('ZREM', ready_of(state[2], queue), queue) end
    call('DEL', stream, stream .. ':state', stream .. ':entries', stream .. ':returned')
    call('SREM', P .. 'queues', queue)
  end
end
return dead
