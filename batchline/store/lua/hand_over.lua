-- Removes and returns the counts and failures that a pool's own Redis has gathered.
-- Returns {{version, its counters}..., the fresh counts, failures from the oldest on}.

local counts, failures = {}, {}
for at, version in ipairs(call('SMEMBERS', P .. 'counted')) do
  counts[at] = {version, call('HGETALL', P .. 'counters:' .. version)}
  call('DEL', P .. 'counters:' .. version)
end
for _, name in ipairs(call('ZRANGE', P .. 'failing', 0, -1)) do
  local logged = call('LRANGE', P .. 'failures:' .. name, 0, -1)
  for at = #logged, 1, -1 do failures[#failures + 1] = logged[at] end
  call('DEL', P .. 'failures:' .. name)
end
local fresh = call('HGETALL', P .. 'fresh')
call('DEL', P .. 'counted', P .. 'fresh', P .. 'failing')
return {counts, fresh, failures}
