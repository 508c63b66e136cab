-- Adds to a version's counters, and to the fresh counts and bins that series.lua folds.
--
-- A percentile's bins may be hundreds, so they go together, as one item of a list. A key's use goes
-- only to what usage.lua takes.

local COUNTERS_MS, FRESH_MS = 30 * 86400000, 60000
-- The list grows this long only while no web process folds it.
local MOST_FRESH_BINS = 500

-- `amounts` has a number for each field.
local function count(version, amounts)
  local fresh, bins, first, first_use = P .. 'fresh:' .. version, {}, false, false
  for field, amount in pairs(amounts) do
    local family = string.sub(field, 1, 4)
    if family == 'bin:' then
      bins[tonumber(string.sub(field, 5))] = amount
    elseif family == 'use:' then
      local name = whole(math.floor(clock[1] / 86400)) .. ' ' .. version .. ' ' .. field
      first_use = call('HINCRBY', P .. 'usage', name, whole(amount)) == amount or first_use
    else
      call('HINCRBY', P .. 'counters:' .. version, field, whole(amount))
      first = call('HINCRBY', fresh, field, whole(amount)) == amount or first
    end
  end
  if next(bins) then
    local length = call('RPUSH', fresh .. ':bins', cmsgpack.pack(bins))
    if length > MOST_FRESH_BINS then call('LPOP', fresh .. ':bins') end
    first = length == 1 or first
  end
  if first_use then call('PEXPIRE', P .. 'usage', COUNTERS_MS) end
  -- The rest is needed only for a field's first count since series.lua last ran.
  if not first then return end
  call('ZADD', P .. 'unfolded', 'NX', whole(now), version)
  for _, key in ipairs({fresh, fresh .. ':bins', P .. 'unfolded'}) do call('PEXPIRE', key, FRESH_MS) end
  call('PEXPIRE', P .. 'counters:' .. version, COUNTERS_MS)
  call('SADD', P .. 'counted', version)
end
