-- Moves fresh counts into their versions' rings of points, the longest waiting first.
--
-- Redis serves nobody meanwhile, so one call does only a little. It takes the versions that have
-- waited since `args.up_to` or before, by default now. Returns {the time, how many are left}.

local COLUMNS = {
  ['items:ok'] = 1, ['items:invalid_input'] = 2, ['items:cancelled'] = 2, items = 3, refused = 4,
  queue_seconds = 5, ['queue_seconds:sum'] = 6, batch_size = 7, ['batch_size:sum'] = 8,
  ['compute_seconds:sum'] = 9, worker_microseconds = 10,
}
-- A call ends once its points have this many bytes: those of one busy version, or a few quiet ones.
local ENOUGH_BYTES = 600

-- Returns the bytes of the points that it wrote.
local function fold(version)
  local source = P .. 'fresh:' .. version
  local fresh = call('HGETALL', source)
  local added, binned, any = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, {}, false
  for at = 1, #fresh, 2 do
    local column = COLUMNS[fresh[at]] or COLUMNS[string.match(fresh[at], '^[^:]*')]
    if column then added[column], any = added[column] + fresh[at + 1], true end
  end
  for _, packed in ipairs(call('LRANGE', source .. ':bins', 0, -1)) do
    for bin, amount in pairs(cmsgpack.unpack(packed)) do binned[bin] = amount + (binned[bin] or 0) end
  end
  call('DEL', source, source .. ':bins')
  if not (any or next(binned)) then return 0 end

  local key, bytes = P .. 'series:' .. version, 0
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
    for bin, amount in pairs(binned) do bins[bin] = amount + (bins[bin] or 0) end
    -- An empty table would be packed as a list.
    packed = cmsgpack.pack({args.format, slot, counts, next(bins) and bins})
    call('HSET', key, field, packed)
    bytes = bytes + #packed
  end
  call('EXPIRE', key, args.keep)
  call('ZADD', P .. 'active', clock[1], version)
  return bytes
end

local up_to, bytes = args.up_to or now, 0
for _, version in ipairs(call('ZRANGEBYSCORE', P .. 'unfolded', '-inf', up_to, 'LIMIT', 0, 8)) do
  call('ZREM', P .. 'unfolded', version)
  bytes = bytes + fold(version)
  if bytes >= ENOUGH_BYTES then break end
end
if bytes > 0 then
  call('ZREMRANGEBYSCORE', P .. 'active', '-inf', clock[1] - args.keep)
  call('EXPIRE', P .. 'active', args.keep)
end
return {now, call('ZCOUNT', P .. 'unfolded', '-inf', up_to)}
