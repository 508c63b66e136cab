-- Admits or refuses each group of entries as a whole, and queues those that it admits.
--
-- Returns {verdict, detail} for each group:
--   queued             the ids of its entries
--   stale              the current epoch: the registry has changed since the caller read it
--   repeated           the id and the digest of an earlier request with one of its idempotency keys
--   memory, rate       nothing: Redis is short of memory, or the API key is over its rate
--   full, share, late  the expected wait in milliseconds: the queue is full, the API key has its
--                      share of it, or the items would miss their deadline

--#include lib/blobs.lua
--#include lib/drain_rate.lua
--#include lib/epoch.lua
--#include lib/pieces.lua
--#include lib/queue_names.lua
--#include lib/rate.lua
--#include lib/ready.lua
--#include lib/volatile.lua

local epoch = current_epoch()
-- Places in a record, which `_Record` in queue/merging.py defines.
local ID, IDEMPOTENCY, DIGEST, FAILED = 1, 2, 3, 4

-- Once a lane is half full, an API key that is already in it must leave capacity for the others.
-- With `as_if_in`, what is added counts as already there.
local function over_share(all, mine, added, limit, as_if_in)
  if as_if_in then all, mine, added = all + added, mine + added, 0 end
  if mine == 0 or all * 2 < limit then return false end
  return mine + added > limit - math.floor(limit / (all > mine and 2 or 5))
end

-- Returns what is known of an earlier request that one of these repeats, if there is one.
local function repeated(records)
  local names, seen = {}, {}
  for _, record in ipairs(records) do
    local name = record[IDEMPOTENCY]
    if seen[name] then return seen[name][ID] .. ' ' .. seen[name][DIGEST] end
    if name ~= '' then names[#names + 1], seen[name] = P .. 'idempotency:' .. name, record end
  end
  for at = 1, #names, 2000 do
    for _, earlier in ipairs(call('MGET', unpack(names, at, math.min(at + 1999, #names)))) do
      if earlier then return earlier end
    end
  end
end

-- Returns the verdict and the detail of a refusal. If there is none, it charges the key's rate.
local function refusal(group, state)
  if group.epoch and group.epoch ~= epoch then return 'stale', epoch end
  local earlier = group.records and repeated(group.records)
  if earlier then return 'repeated', earlier end
  if args.short_of_memory and not group.ignores_memory_limit then return 'memory', '' end
  for key in string.gmatch(group.blobs, '%S+') do
    if call('EXISTS', key) == 0 then return 'memory', '' end
  end

  local full_at = group.rate and full_after(group.key, group.requests, group.rate)
  if group.rate and not full_at then return 'rate', '' end

  local items, bytes, drain_rate = state.items, state.bytes, state.drain_rate
  -- In a group of several requests, the last also waits for the others.
  local ahead = items + (group.requests > 1 and group.items or 0)
  local wait = drain_rate and math.floor(ahead / drain_rate) or 0
  if items + group.items > group.max_items or bytes + group.bytes > group.max_bytes then
    return 'full', wait
  end
  -- Stored requests stay long, so several together get no more room than they would one by one.
  local several = group.records and #group.records > 1
  if over_share(items, state.own_items, group.items, group.max_items, several)
      or over_share(bytes, state.own_bytes, group.bytes, group.max_bytes, several) then
    return 'share', wait
  end
  -- The margin leaves time to run the items, and absorbs the estimate's noise.
  if wait > 0.7 * group.timeout then return 'late', wait end

  if full_at then charge(group.key, full_at) end
end

local function read_state(group)
  local key = stream_of(group.queue) .. ':state'
  local found = call('HMGET', key, 'items', 'bytes', 'items:' .. group.key, 'bytes:' .. group.key,
    'drain_rate', 'pool', 'turn', 'window', 'measured')
  return {
    key = key, items = tonumber(found[1] or 0), bytes = tonumber(found[2] or 0),
    own_items = tonumber(found[3] or 0), own_bytes = tonumber(found[4] or 0),
    drain_rate = tonumber(found[5]), pool = found[6], turn = found[7], window = found[8],
    measured = found[9],
  }
end

-- Queues the entries and returns their ids.
-- From `first` on, ARGV has each entry's body and then its state, which lacks only the time.
local function add_entries(group, state, first)
  local stream, write = stream_of(group.queue), writer_of(group.queue)
  if state.pool ~= group.pool then
    if call('SADD', P .. 'queues', group.queue) == 1 then
      redis.pcall('XGROUP', 'CREATE', stream, GROUP, 0, 'MKSTREAM')
    end
    set_pool(group.queue, group.pool)
  end
  local ids, states, time = {}, {}, whole(now)
  local since = '{"since":' .. time .. ','
  for at = first, first + 2 * group.entries - 1, 2 do
    local id = write('XADD', stream, '*', 'body', ARGV[at])
    ids[#ids + 1], states[#states + 1] = id, id
    states[#states + 1] = since .. string.sub(ARGV[at + 1], 2)
  end
  in_pieces(write, 'HSET', stream .. ':entries', states)
  write('HSET', state.key, 'version', group.version, 'used', time,
    'items', whole(state.items + group.items), 'bytes', whole(state.bytes + group.bytes),
    'items:' .. group.key, whole(state.own_items + group.items),
    'bytes:' .. group.key, whole(state.own_bytes + group.bytes))
  if state.items == 0 then end_backlog(write, state.key, state.window, state.measured) end
  offer(group.queue, group.pool, state.turn)
  return ids
end

-- Creates a stored request. ARGV[at] is its header, and the errors of its invalid items follow.
local function add_record(group, record, ids, at)
  local id, idempotency, digest, failed, count, open, first, last, timeout, keep, url = unpack(record)
  local key, deadline, lifetime = P .. 'request:' .. id, whole(now + timeout), whole(timeout + keep)
  call('HSET', key, 'header', ARGV[at], 'owner', group.key, 'version', group.version,
    'queue', group.queue, 'entries', table.concat(ids, ' ', first, last), 'count', count,
    'open', open, 'deadline', deadline, 'keep', keep, 'idempotency', idempotency)
  for position, index in ipairs(failed) do call('HSET', key, index, ARGV[at + position]) end
  call('PEXPIRE', key, lifetime)
  if idempotency ~= '' then
    call('SET', P .. 'idempotency:' .. idempotency, id .. ' ' .. digest, 'PX', lifetime)
  end
  if url ~= '' then
    local callback = P .. 'callback:' .. id
    call('HSET', key, 'callback', 1)
    call('HSET', callback, 'format', 1, 'url', url, 'version', group.version,
      'count', count, 'items:invalid_input', #failed)
    call('PEXPIRE', callback, lifetime + 7 * 86400000)
    call('ZADD', P .. 'callbacks', deadline, id)
  end
end

-- Passes over some binary values, and returns the place in ARGV of the first.
local function skip_values(number)
  taken = taken + number
  return taken - number + 1
end

local verdicts = {}
for position, group in ipairs(args.groups) do
  local entries = skip_values(2 * group.entries)
  local records, headers = group.records or {}, {}
  for at, record in ipairs(records) do headers[at] = skip_values(1 + #record[FAILED]) end
  local state = read_state(group)
  local verdict, detail = refusal(group, state)
  if verdict then
    delete_blobs(group.blobs)
  else
    local ids = add_entries(group, state, entries)
    for at, record in ipairs(records) do add_record(group, record, ids, headers[at]) end
    verdict, detail = 'queued', table.concat(ids, ' ')
  end
  verdicts[position] = {verdict, tostring(detail)}
end
return verdicts
