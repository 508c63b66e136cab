-- Adds to a canary's tally, and returns the sums of its present window and the one before.
-- A window ends once it is both old enough and full enough, so a quiet canary is checked too.

local key = P .. 'canary:' .. args.uid
local window = call('HMGET', key, 'since', 'requests')
local ended = window[1] and now - window[1] >= args.window_ms
  and tonumber(window[2]) >= args.min_requests
if ended or not window[1] then call('HSET', key, 'since', now) end

local sums = {}
for position, name in ipairs(args.names) do
  if ended then call('HSET', key, 'before:' .. name, call('HGET', key, name), name, 0) end
  sums[position] = call('HINCRBY', key, name, args.amounts[position])
    + (call('HGET', key, 'before:' .. name) or 0)
end
call('PEXPIRE', key, args.keep_ms)
return sums
