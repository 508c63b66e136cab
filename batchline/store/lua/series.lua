-- Moves the fresh counts into each version's rings of points. Returns the time.

local COLUMNS = {
  ['items:ok'] = 1, ['items:invalid_input'] = 2, ['items:cancelled'] = 2, items = 3, refused = 4,
  queue_seconds = 5, ['queue_seconds:sum'] = 6, batch_size = 7, ['batch_size:sum'] = 8,
  ['compute_seconds:sum'] = 9, worker_microseconds = 10,
}

local fresh = call('HGETALL', P .. 'fresh')
call('DEL', P .. 'fresh')
local sums, binned = {}, {}
for at = 1, #fresh, 2 do
  local version, field, family = string.match(fresh[at], '^(%S+) (([^:]*).*)')
  local column = COLUMNS[field] or COLUMNS[family]
  if (column or family == 'bin') and not sums[version] then
    sums[version], binned[version] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, {}
  end
  if column then
    sums[version][column] = sums[version][column] + fresh[at + 1]
  elseif family == 'bin' then
    binned[version][tonumber(string.sub(field, 5))] = tonumber(fresh[at + 1])
  end
end

for version, added in pairs(sums) do
  local key = P .. 'series:' .. version
  for _, ring in ipairs(args.rings) do
    local step, size = ring[1], ring[2]
    local slot = math.floor(clock[1] / step)
    local field = step .. ':' .. slot % size
    local packed = call('HGET', key, field)
    local old = packed and cmsgpack.unpack(packed)
    if old and old[2] ~= slot then old = nil end
    local counts, bins = {}, old and old[4] or {}
    for column, amount in ipairs(added) do
      counts[column] = amount + (old and old[3][column] or 0)
    end
    for bin, amount in pairs(binned[version]) do bins[bin] = amount + (bins[bin] or 0) end
    -- An empty table would be packed as a list.
    call('HSET', key, field, cmsgpack.pack({args.format, slot, counts, next(bins) and bins}))
  end
  call('EXPIRE', key, args.keep)
  call('ZADD', P .. 'active', clock[1], version)
end
if next(sums) then
  call('ZREMRANGEBYSCORE', P .. 'active', '-inf', clock[1] - args.keep)
  call('EXPIRE', P .. 'active', args.keep)
end
return now
