-- Adds to a version's counters, and to the fresh counts that series.lua folds.
--
-- A percentile's bin goes only to the fresh counts. A key's use goes only to what usage.lua takes.

local COUNTERS_MS = 30 * 86400000

-- `amounts` has a number for each field.
local function count(version, amounts)
  local first, first_use = false, false
  for field, amount in pairs(amounts) do
    local family = string.sub(field, 1, 4)
    if family == 'use:' then
      local name = whole(math.floor(clock[1] / 86400)) .. ' ' .. version .. ' ' .. field
      first_use = call('HINCRBY', P .. 'usage', name, whole(amount)) == amount or first_use
    else
      if family ~= 'bin:' then call('HINCRBY', P .. 'counters:' .. version, field, whole(amount)) end
      first = call('HINCRBY', P .. 'fresh', version .. ' ' .. field, whole(amount)) == amount or first
    end
  end
  if first_use then call('PEXPIRE', P .. 'usage', COUNTERS_MS) end
  -- The rest is needed only for a field's first count since series.lua last ran.
  if not first then return end
  call('PEXPIRE', P .. 'fresh', 60000)
  call('PEXPIRE', P .. 'counters:' .. version, COUNTERS_MS)
  call('SADD', P .. 'counted', version)
end
