-- Adds evidence to a comparison, and returns the ids of the cases that made it onto a list.
-- With `kept`, stores the inputs of such cases instead, unless they have been pushed off since.
-- With `forget`, the names of the lists, deletes it all.

local key = args.key
local cases = key .. ':cases'

if args.forget then
  for _, id in ipairs(call('HKEYS', cases)) do call('DEL', key .. ':inputs:' .. id) end
  for _, kind in ipairs(args.forget) do call('DEL', key .. ':' .. kind) end
  return call('DEL', key, cases)
end

if args.kept then
  for id, item in pairs(args.kept) do
    if call('HEXISTS', cases, id) == 1 then
      call('SET', key .. ':inputs:' .. id, item, 'PX', args.keep_ms)
    end
  end
  return {}
end

call('HSETNX', key, 'since', now)
for field, amount in pairs(args.sums) do call('HINCRBYFLOAT', key, field, amount) end
for field, peak in pairs(args.peaks) do
  if peak > tonumber(call('HGET', key, field) or -1) then call('HSET', key, field, peak) end
end

local listed = {}
for kind, list in pairs(args.lists) do
  local ranks = key .. ':' .. kind
  for _, case in ipairs(list.cases) do
    local full = call('ZCARD', ranks) >= list.limit
    local last = call('ZRANGE', ranks, 0, 0, 'WITHSCORES')
    if full and case.rank <= tonumber(last[2]) then break end
    if full then
      call('ZREM', ranks, last[1])
      call('HDEL', cases, last[1])
      call('DEL', key .. ':inputs:' .. last[1])
    end
    call('ZADD', ranks, case.rank, case.id)
    call('HSET', cases, case.id, case.text)
    listed[#listed + 1] = case.id
  end
  call('PEXPIRE', ranks, args.keep_ms)
end
call('PEXPIRE', key, args.keep_ms)
call('PEXPIRE', cases, args.keep_ms)
return listed
