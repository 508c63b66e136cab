-- Removes and returns the failures that a pool's own Redis has gathered, and a few versions' counts.
-- Returns {{version, its counters, its fresh bins}..., failures from the oldest on, versions left}.

local counts, failures = {}, {}
for at, version in ipairs(call('SPOP', P .. 'counted', 8)) do
  local totals, fresh = P .. 'counters:' .. version, P .. 'fresh:' .. version
  counts[at] = {version, call('HGETALL', totals), call('LRANGE', fresh .. ':bins', 0, -1)}
  call('DEL', totals, fresh, fresh .. ':bins')
  call('ZREM', P .. 'unfolded', version)
end
for _, name in ipairs(call('ZRANGE', P .. 'failing', 0, -1)) do
  local logged = call('LRANGE', P .. 'failures:' .. name, 0, -1)
  for at = #logged, 1, -1 do failures[#failures + 1] = logged[at] end
  call('DEL', P .. 'failures:' .. name)
end
call('DEL', P .. 'failing')
return {counts, failures, call('SCARD', P .. 'counted')}
