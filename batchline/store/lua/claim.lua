-- Gives a consumer entries of one queue, among those whose version it has loaded.
--
-- Lanes are tried in the order given. Within a lane, the queue that has used the least compute time
-- goes first (fair queueing). With `top_up`, it takes more entries of that queue only.
--
-- Returns {now, queue, {id, state, body, awaited}..., uids that have work but are not loaded,
-- whether more waits}, or nil if the consumer must register first.

--#include lib/put_back.lua
--#include lib/queue_names.lua
--#include lib/volatile.lua
--#include lib/wake.lua

local me = P .. 'consumer:' .. args.consumer
local pool = P .. 'pool:' .. args.pool
local MOST_ENTRIES = 500
-- Queues are treated fairly to within this many seconds, so most claims need not write the clock.
local GRAIN = 0.005

-- Claims the next `wanted` entries, or all that wait. Those that were handed back come first.
local function next_entries(stream, wanted)
  local found = {}
  while #found < wanted do
    local ids = call('LPOP', stream .. ':returned', whole(wanted - #found))
    if not ids then break end
    for _, claimed in ipairs(call('XCLAIM', stream, GROUP, args.consumer, '0', unpack(ids))) do
      found[#found + 1] = claimed
    end
  end
  if #found < wanted then
    -- It fails if the queue has been deleted.
    local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, args.consumer,
      'COUNT', whole(wanted - #found), 'STREAMS', stream, '>')
    if read and read.err and not string.find(read.err, 'NOGROUP', 1, true) then error(read) end
    for _, claimed in ipairs(read and read[1] and read[1][2] or {}) do found[#found + 1] = claimed end
  end
  return found
end

-- Claims whole entries up to `capacity` items and `max_bytes`, and returns them and whether more
-- waits. With `first_always`, the first is taken whatever its size. A suspect is claimed alone.
local function take(queue, capacity, first_always)
  local stream = stream_of(queue)
  local entries, awaited, wanted, largest, bytes = {}, {}, 2, 1, 0
  while true do
    local found, ids = next_entries(stream, wanted), {}
    for at, claimed in ipairs(found) do ids[at] = claimed[1] end
    for at, state in ipairs(ids[1] and call('HMGET', stream .. ':entries', unpack(ids)) or {}) do
      local entry = cjson.decode(state)
      bytes = bytes + entry.bytes
      local fits = entry.items <= capacity and bytes <= args.max_bytes and not entry.suspect
      if not fits and (entries[1] or not first_always) then
        put_back(stream, ids, at)
        return entries, true
      end
      local reply = entry.reply
      if reply and not awaited[reply] then awaited[reply] = call('EXISTS', P .. 'web:' .. reply) end
      entries[#entries + 1] = {ids[at], state, found[at][2][2], reply and awaited[reply] or 1}
      capacity = entry.suspect and 0 or capacity - entry.items
      largest = math.max(largest, entry.items)
    end
    if #found < wanted then return entries, false end
    -- Ask for as many as seem to fit and one more, but few at first: the rest may be larger.
    wanted = math.min(math.max(math.floor(capacity / largest), 0) + 1, 4 * #entries, MOST_ENTRIES)
  end
end

-- Takes entries. If more waits it wakes another consumer, and if not the queue is no longer ready.
local function claim(queue, capacity, first_always)
  local entries, more = take(queue, capacity, first_always)
  if more then
    wake_one(args.pool, queue)
  else
    writer_of(queue)('ZREM', ready_of(args.pool, queue), queue)
  end
  if entries[1] then call('SADD', me .. ':held', queue) end
  return entries, more
end

if args.top_up then
  if call('EXISTS', me) == 0 then return nil end
  local entries, more = claim(args.top_up, args.capacity, false)
  for _, lane in ipairs(args.lanes) do
    more = more or call('ZSCORE', pool .. ':ready:' .. lane, uid_of(args.top_up) .. ':' .. lane)
  end
  return {now, args.top_up, entries, {}, more and 1 or 0}
end

-- Keeps the lane's clock and the queue's virtual time together, so that a queue saves up no
-- compute time while it is empty or not loaded.
local function start_turn(queue, lane, virtual_time)
  local write = writer_of(queue)
  local time = tonumber(call('HGET', pool .. ':clock', lane) or 0)
  if virtual_time < time then
    write('HSET', stream_of(queue) .. ':state', 'turn', time)
  elseif virtual_time > time + GRAIN then
    write('HSET', pool .. ':clock', lane, virtual_time)
    write('PEXPIRE', pool .. ':clock', '60000')
  end
end

volatile('HDEL', pool .. ':waiting', args.consumer)
local cold = {}
for _, lane in ipairs(args.lanes) do
  local ready = pool .. ':ready:' .. lane
  local skipped = 0
  while true do
    local rank = whole(skipped)
    local head = call('ZRANGE', ready, rank, rank, 'WITHSCORES')
    local queue = head[1]
    if not queue then break end
    local uid = uid_of(queue)
    -- A consumer that Redis does not know has no version loaded.
    local capacity = tonumber(call('HGET', me .. ':loaded', uid))
    if string.find(args.full, uid, 1, true) then
      skipped = skipped + 1
      wake_one(args.pool, queue)
    elseif capacity then
      local entries, more = claim(queue, math.max(capacity, args.capacities[queue] or 0), true)
      if entries[1] then
        start_turn(queue, lane, tonumber(head[2]))
        return {now, queue, entries, cold, more and 1 or 0}
      end
    else
      skipped = skipped + 1
      cold[#cold + 1] = uid
      if skipped <= 8 then wake_one(args.pool, queue, true) end
    end
  end
end
volatile('DEL', P .. 'wake:' .. args.consumer)
if call('EXISTS', me) == 0 then return nil end
if not args.busy then volatile('HSET', pool .. ':waiting', args.consumer, args.full) end
return {now, '', {}, cold, 0}
