-- Admits or refuses each group of entries as a whole. Returns a verdict and a detail a group.

local epoch = current_epoch()

-- Once a lane is half full, a key that is already in it leaves room for the others.
local function over_share(all, mine, added, limit)
  if mine == 0 or all * 2 < limit then return false end
  return mine + added > limit - math.floor(limit / (all > mine and 2 or 5))
end

local function refusal(group)
  if group.epoch and group.epoch ~= epoch then return 'stale', epoch end
  local record = group.record
  if record and record.idempotency ~= '' then
    local earlier = call('GET', P .. 'idempotency:' .. record.idempotency)
    if earlier then return 'repeated', earlier end
  end
  if args.short_of_memory and not group.drains then return 'memory', '' end
  for _, entry in ipairs(group.entries) do
    for key in string.gmatch(entry.blobs, '%S+') do
      if call('EXISTS', key) == 0 then return 'memory', '' end
    end
  end

  local full_at
  if group.rate then
    full_at = tonumber(call('GET', P .. 'rate:' .. group.key)) or 0
    full_at = math.max(full_at, now) + group.requests * 1000 / group.rate
    if full_at - now > 1000.5 then return 'rate', '' end
  end

  local state = call('HMGET', stream_of(group.queue) .. ':state',
    'items', 'bytes', 'items:' .. group.key, 'bytes:' .. group.key, 'drain_rate')
  local items, bytes = tonumber(state[1]) or 0, tonumber(state[2]) or 0
  local drain_rate = tonumber(state[5])
  -- In a group of several requests, the last also waits for the others.
  local ahead = items + (group.requests > 1 and group.items or 0)
  local wait = drain_rate and math.floor(ahead / drain_rate) or 0
  if items + group.items > group.max_items or bytes + group.bytes > group.max_bytes then
    return 'full', wait
  end
  if over_share(items, tonumber(state[3]) or 0, group.items, group.max_items)
      or over_share(bytes, tonumber(state[4]) or 0, group.bytes, group.max_bytes) then
    return 'share', wait
  end
  -- The margin leaves time to run the items, and absorbs the estimate's noise.
  if wait > 0.7 * group.timeout then return 'late', wait end

  if full_at then call('SET', P .. 'rate:' .. group.key, full_at, 'PX', 2000) end
end

local function add_entries(group, bodies)
  local stream = stream_of(group.queue)
  local state = stream .. ':state'
  if call('SADD', P .. 'queues', group.queue) == 1 then
    redis.pcall('XGROUP', 'CREATE', stream, GROUP, 0, 'MKSTREAM')
  end
  local ids = {}
  for position, entry in ipairs(group.entries) do
    ids[position] = call('XADD', stream, '*', 'body', bodies[position])
    entry.key, entry.since = group.key, now
    if group.record then entry.stored = group.record.id else entry.reply = args.reply end
    put_entry(group.queue, ids[position], entry)
  end
  set_pool(group.queue, group.pool)
  call('HSET', state, 'version', group.version, 'used', now)
  if call('HINCRBY', state, 'items', group.items) == group.items then
    end_backlog(state)
  end
  call('HINCRBY', state, 'bytes', group.bytes)
  call('HINCRBY', state, 'items:' .. group.key, group.items)
  call('HINCRBY', state, 'bytes:' .. group.key, group.bytes)
  mark_ready(group.queue)
  return table.concat(ids, ' ')
end

local function add_record(group, ids, header, errors)
  local record = group.record
  local key = P .. 'request:' .. record.id
  call('HSET', key, 'header', header, 'owner', group.key, 'version', group.version,
    'queue', group.queue, 'entries', ids, 'count', record.count, 'open', group.items,
    'deadline', now + group.timeout, 'keep', record.keep, 'idempotency', record.idempotency)
  for position, index in ipairs(record.failed) do call('HSET', key, index, errors[position]) end
  local lifetime = group.timeout + record.keep
  call('PEXPIRE', key, lifetime)
  if record.idempotency ~= '' then
    call('SET', P .. 'idempotency:' .. record.idempotency, record.id .. ' ' .. record.digest,
      'PX', lifetime)
  end
end

local function next_values(number)
  local values = {}
  for position = 1, number do values[position] = next_value() end
  return values
end

local verdicts = {}
for position, group in ipairs(args.groups) do
  local bodies = next_values(#group.entries)
  local header = group.record and next_value()
  local errors = group.record and next_values(#group.record.failed)
  local verdict, detail = refusal(group)
  if verdict then
    for _, entry in ipairs(group.entries) do delete_blobs(entry) end
  else
    verdict, detail = 'queued', add_entries(group, bodies)
    if group.record then add_record(group, detail, header, errors) end
  end
  verdicts[position] = {verdict, tostring(detail)}
end
return verdicts
