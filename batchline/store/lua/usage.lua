-- Sets the counted use aside as a batch, and returns that batch until it is told to forget it.

local counted, batch = P .. 'usage', P .. 'usage:batch'

if args.forget then
  if call('HGET', batch, 'id') == args.forget then call('DEL', batch) end
  return {}
end
if call('EXISTS', batch) == 0 and call('EXISTS', counted) == 1 then
  call('RENAME', counted, batch)
  call('HSET', batch, 'id', args.take)
end
return call('HGETALL', batch)
