-- Adds to a version's counters, and to the fresh counts that series.lua folds.

local COUNTERS_MS = 30 * 86400000

local function count(version, field, amount)
  call('HINCRBY', P .. 'counters:' .. version, field, amount)
  -- The rest is needed only for a field's first count since series.lua last ran.
  if call('HINCRBY', P .. 'fresh', version .. ' ' .. field, amount) ~= amount then return end
  call('PEXPIRE', P .. 'fresh', 60000)
  call('PEXPIRE', P .. 'counters:' .. version, COUNTERS_MS)
  call('SADD', P .. 'counted', version)
end
