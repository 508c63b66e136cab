-- Adds to a version's counters, and to the fresh counts that series.lua folds.

local COUNTERS_MS = 30 * 86400000

-- `amounts` has a number for each field.
local function count(version, amounts)
  local first = false
  for field, amount in pairs(amounts) do
    call('HINCRBY', P .. 'counters:' .. version, field, whole(amount))
    first = call('HINCRBY', P .. 'fresh', version .. ' ' .. field, whole(amount)) == amount or first
  end
  -- The rest is needed only for a field's first count since series.lua last ran.
  if not first then return end
  call('PEXPIRE', P .. 'fresh', 60000)
  call('PEXPIRE', P .. 'counters:' .. version, COUNTERS_MS)
  call('SADD', P .. 'counted', version)
end
