-- Runs ahead of every script. ARGV[1] is the call's arguments as JSON; binary values follow it.
-- A script's time goes mostly on its number of calls, so each call does as much as it can.
--
-- Keys, after the prefix. Q is a queue's name, `uid:lane`.            What bounds it
--   queue:Q             stream of entry bodies                        admission; deleted when idle
--   queue:Q:entries     hash: entry id -> its state, as JSON          the same
--   queue:Q:state       hash: counts, pool, virtual time, drain rate  the same
--   queue:Q:returned    list of entry ids to claim first              the same
--   queues              set of Q                                      the same
--   blob:T              a large tensor of an entry, or a large reply  deleted with it; expires
--   pool:P:ready:LANE   zset of Q with waiting entries, by turn       the number of queues
--   pool:P:clock        hash: lane -> virtual time                    expires
--   pool:P:idle         set of waiting consumers                      leases
--   consumers           zset of consumers, by the end of their lease  leases
--   consumer:C          hash: pool, what its heartbeat reports        leases
--   consumer:C:loaded   hash: uid -> items to claim at once           leases
--   consumer:C:held     set of Q that it has claimed from             leases
--   wake:C              list that an idle consumer blocks on          leases
--   web:A, replies:A    a web process's presence, and its replies     expire
--   request:ID          hash: a stored request and its results        expires
--   request:ID:watchers set of web processes that long-poll it        expires
--   callback:ID         hash: its URL, and its items by outcome       deleted when told; expires
--   callbacks           zset of those IDs, by when to look            the same
--   tokens:S...         token streams; see streams.lua                expire
--   idempotency:K       a request's id and its body's digest          expires with the request
--   trace:ID            the traceparent of a request that is traced   expires
--   rate:K              when a key's allowance is next full           expires
--   counters:V, counted a version's metrics; the set of V             expire
--   fresh               hash: counts that are in no series yet        folded each second; expires
--   series:V, active    a version's rings of points; zset of V        300 points; expire
--   failures:M:CODE     list: a model's latest failures of one code   100 entries; expires
--   failing             zset of M:CODE, by its latest failure         200 lists; expires
--   canary:U            hash: a canary's tally, in two windows        expires
--   comparison:A:B...   a shadow's sums, 25 cases and their inputs    expire
--   load-deaths:UID     processes that died while loading a version   expires
--   sweeping            the lease on the next pass of upkeep          expires
--   epoch               see epoch.py                                  one key
--   celery:*            doorbells                                     expire

local P = 'bl1:'
local GROUP = 'workers'
local REPLY_MS = '30000'
local MAX_RESULT_BYTES = 500 * 2^20
local COUNTERS_MS = 30 * 86400000
local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local taken = 1
local function next_value()
  taken = taken + 1
  return ARGV[taken]
end

local function current_epoch()
  local epoch = call('GET', P .. 'epoch')
  if not epoch then
    epoch = clock[1] .. clock[2]
    call('SET', P .. 'epoch', epoch)
  end
  return epoch
end

-- Much quicker than Redis's own way of writing a number.
local function whole(number) return string.format('%d', number) end

local function stream_of(queue) return P .. 'queue:' .. queue end
local function uid_of(queue) return string.match(queue, '^[^:]*') end
local function ready_of(pool, queue)
  return P .. 'pool:' .. pool .. ':ready:' .. string.match(queue, '[^:]*$')
end

local function get_entry(queue, id)
  local entry = call('HGET', stream_of(queue) .. ':entries', id)
  return entry and cjson.decode(entry)
end

local function put_entry(queue, id, entry)
  call('HSET', stream_of(queue) .. ':entries', id, cjson.encode(entry))
end

local function delete_blobs(blobs)
  for key in string.gmatch(blobs, '%S+') do call('DEL', key) end
end

-- Does nothing the second time, so counts stay right when an entry is delivered twice.
-- Lua cannot pass more than some thousands of ids to a call.
local function drop_entries(queue, ids, first, last)
  local stream = stream_of(queue)
  local state = stream .. ':state'
  local items, bytes = {}, {}
  for _, text in ipairs(call('HMGET', stream .. ':entries', unpack(ids, first, last))) do
    if text then
      local entry = cjson.decode(text)
      if entry.blobs ~= '' then delete_blobs(entry.blobs) end
      items[entry.key] = (items[entry.key] or 0) + entry.items
      bytes[entry.key] = (bytes[entry.key] or 0) + entry.bytes
    end
  end
  if not next(items) then return end
  call('HDEL', stream .. ':entries', unpack(ids, first, last))
  call('XACK', stream, GROUP, unpack(ids, first, last))
  call('XDEL', stream, unpack(ids, first, last))
  for key, dropped in pairs(items) do
    local own_items, own_bytes = 'items:' .. key, 'bytes:' .. key
    local old = call('HMGET', state, 'items', 'bytes', own_items, own_bytes)
    call('HSET', state, 'items', whole(old[1] - dropped), 'bytes', whole(old[2] - bytes[key]),
      own_items, whole(old[3] - dropped), own_bytes, whole(old[4] - bytes[key]))
  end
end

local function drop_entry(queue, id) drop_entries(queue, {id}, 1, 1) end

-- The drain rate outlives a backlog for a while. An overloaded queue empties whenever its items
-- expire, and without a rate it would admit the next flood whole, which would expire in turn.
local function end_backlog(state, window, measured)
  if window then call('HDEL', state, 'window') end
  if measured and now - measured > 5000 then call('HDEL', state, 'drain_rate', 'measured') end
end

local function wake(consumer) call('RPUSH', P .. 'wake:' .. consumer, '1') end

-- Prefers a consumer that holds the version; any other would have to load it first.
local function wake_one(pool, queue, only_warm)
  local idle_key = P .. 'pool:' .. pool .. ':idle'
  local idle = call('SMEMBERS', idle_key)
  local chosen = not only_warm and idle[1]
  for _, consumer in ipairs((only_warm or idle[2]) and idle or {}) do
    if call('HEXISTS', P .. 'consumer:' .. consumer .. ':loaded', uid_of(queue)) == 1 then
      chosen = consumer
      break
    end
  end
  if chosen then
    call('SREM', idle_key, chosen)
    wake(chosen)
  end
end

local function offer(queue, pool, turn)
  call('ZADD', ready_of(pool, queue), 'NX', turn or '0', queue)
  wake_one(pool, queue)
end

local function mark_ready(queue)
  local state = call('HMGET', stream_of(queue) .. ':state', 'pool', 'turn')
  if state[1] then offer(queue, state[1], state[2]) end
end

local function set_pool(queue, pool)
  local state = stream_of(queue) .. ':state'
  local old = call('HGET', state, 'pool')
  if old == pool then return end
  if old then call('ZREM', ready_of(old, queue), queue) end
  call('HSET', state, 'pool', pool)
end

local function send_reply(address, message)
  call('RPUSH', P .. 'replies:' .. address, message)
  call('PEXPIRE', P .. 'replies:' .. address, REPLY_MS)
end

local function count(version, field, amount)
  call('HINCRBY', P .. 'counters:' .. version, field, amount)
  -- The rest is needed only for a field's first count since series.lua last ran.
  if call('HINCRBY', P .. 'fresh', version .. ' ' .. field, amount) ~= amount then return end
  call('PEXPIRE', P .. 'fresh', 60000)
  call('PEXPIRE', P .. 'counters:' .. version, COUNTERS_MS)
  call('SADD', P .. 'counted', version)
end

-- `failure` has the fields of Failure, in failures.py.
local function log_failure(failure)
  local name = string.match(failure.version, '^[^@]*') .. ':' .. failure.code
  local key, day = P .. 'failures:' .. name, 86400
  failure.at_ms = now
  failure.message, failure.path = failure.message:sub(1, 500), failure.path:sub(1, 100)
  if call('LPUSH', key, cjson.encode(failure)) > 100 then call('RPOP', key) end
  call('EXPIRE', key, day)
  if call('ZADD', P .. 'failing', now, name) == 1 and call('ZCARD', P .. 'failing') > 200 then
    call('DEL', P .. 'failures:' .. call('ZPOPMIN', P .. 'failing')[1])
  end
  call('EXPIRE', P .. 'failing', day)
end

-- `result` is what is stored for each of the items: packed Outcomes, or ! and a code.
local function log_stored_failure(id, request, indexes, code, result)
  local error = result:sub(1, 1) ~= '!' and cmsgpack.unpack(result)[2][1][4] or {}
  log_failure({
    format = 1, request = id, version = request[2], key = request[5], code = code, items = #indexes,
    message = error[2] or '', path = error[3] or '', indexes = {unpack(indexes, 1, 10)},
  })
end

-- The only writer of a stored request's results. The first result of an item wins.
local function store_results(id, indexes, outcome, next_result)
  local key = P .. 'request:' .. id
  local request = call('HMGET', key, 'open', 'version', 'keep', 'idempotency', 'owner', 'callback',
    'bytes')
  local open, bytes = tonumber(request[1]) or 0, tonumber(request[7]) or 0
  local results, won, result = {}, {}
  for at = 1, #indexes do
    results[at] = next_result()
    bytes = bytes + #results[at]
  end
  if outcome == 'ok' and bytes > MAX_RESULT_BYTES then outcome, results = 'invalid_output', {} end
  for at, index in ipairs(indexes) do
    result = results[at] or '!too_large'
    if open > 0 and call('HSETNX', key, index, result) == 1 then won[#won + 1] = index end
  end
  if #won == 0 then return end
  if outcome == 'ok' and open > #won then call('HSET', key, 'bytes', whole(bytes)) end
  if outcome ~= 'ok' then log_stored_failure(id, request, won, outcome, result) end
  count(request[2], 'items:' .. outcome, #won)
  if request[6] then call('HINCRBY', P .. 'callback:' .. id, 'items:' .. outcome, #won) end
  if call('HINCRBY', key, 'open', -#won) > 0 then return end
  if request[6] then call('ZADD', P .. 'callbacks', now, id) end
  call('PEXPIRE', key, request[3])
  if request[4] ~= '' then call('PEXPIRE', P .. 'idempotency:' .. request[4], request[3]) end
  for _, address in ipairs(call('SMEMBERS', key .. ':watchers')) do send_reply(address, '!' .. id) end
  call('DEL', key .. ':watchers')
end

-- Ends every open item with the error `code`, and takes the request out of its queue.
local function close_request(id, code)
  local request = call('HMGET', P .. 'request:' .. id, 'count', 'queue', 'entries', 'open')
  if not request[1] or request[4] == '0' then return end
  local indexes = {}
  for index = 1, tonumber(request[1]) do indexes[index] = index - 1 end
  store_results(id, indexes, code, function() return '!' .. code end)
  for entry in string.gmatch(request[3], '%S+') do drop_entry(request[2], entry) end
end

-- Puts claimed entries at the front of their queue, from the `first` of `ids` on.
local function put_back(stream, ids, first)
  for at = #ids, first, -1 do
    call('XCLAIM', stream, GROUP, 'returned', '0', ids[at], 'JUSTID')
    call('LPUSH', stream .. ':returned', ids[at])
  end
end

-- Puts what a consumer has claimed at the front of its queues. If it died, they are suspects.
local function hand_back(consumer, died)
  local held = P .. 'consumer:' .. consumer .. ':held'
  for _, queue in ipairs(call('SMEMBERS', held)) do
    local stream = stream_of(queue)
    if call('EXISTS', stream) == 1 then
      local pending = call('XPENDING', stream, GROUP, '-', '+', 1000000, consumer)
      for position = #pending, 1, -1 do
        local id = pending[position][1]
        local entry = get_entry(queue, id)
        if died then
          entry.suspect = true
          if entry.running then entry.deaths = (entry.deaths or 0) + 1 end
        end
        entry.running = nil
        put_entry(queue, id, entry)
        put_back(stream, {id}, 1)
      end
      call('XGROUP', 'DELCONSUMER', stream, GROUP, consumer)
      if #pending > 0 then mark_ready(queue) end
    end
  end
  call('DEL', held)
end

local function remove_consumer(consumer, died)
  local key = P .. 'consumer:' .. consumer
  local pool = call('HGET', key, 'pool')
  if pool then call('SREM', P .. 'pool:' .. pool .. ':idle', consumer) end
  call('DEL', key, key .. ':loaded', P .. 'wake:' .. consumer)
  call('ZREM', P .. 'consumers', consumer)
  hand_back(consumer, died)
end
