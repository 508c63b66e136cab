-- Gives a consumer entries of the queue whose turn it is, among the versions that it holds.
-- Returns {now, queue, {id, state, body, awaited}..., uids that have work but are not loaded},
-- or nil if the consumer must register first.

local me = P .. 'consumer:' .. args.consumer
local pool = P .. 'pool:' .. args.pool
if call('EXISTS', me) == 0 then return nil end

local function next_entry(stream)
  while true do
    local id = call('LPOP', stream .. ':returned')
    if not id then break end
    local claimed = call('XCLAIM', stream, GROUP, args.consumer, 0, id)[1]
    if claimed then return claimed end
  end
  local read = call('XREADGROUP', 'GROUP', GROUP, args.consumer, 'COUNT', 1, 'STREAMS', stream, '>')
  return read and read[1][2][1]
end

-- Whole entries up to `room` items, and whether more may wait. A suspect is claimed alone.
local function take(queue, room, first_always)
  local stream = stream_of(queue)
  local entries = {}
  if call('EXISTS', stream) == 0 then return entries, false end
  while true do
    local found = next_entry(stream)
    if not found then return entries, false end
    local state = call('HGET', stream .. ':entries', found[1])
    local entry = cjson.decode(state)
    if (#entries > 0 or not first_always) and (entry.suspect or entry.items > room) then
      call('XCLAIM', stream, GROUP, 'returned', 0, found[1], 'JUSTID')
      call('LPUSH', stream .. ':returned', found[1])
      return entries, true
    end
    local awaited = entry.reply and call('EXISTS', P .. 'web:' .. entry.reply) or 1
    entries[#entries + 1] = {found[1], state, found[2][2], awaited}
    room = entry.suspect and 0 or room - entry.items
  end
end

local function claim(queue, room, first_always)
  local entries, more = take(queue, room, first_always)
  if more then
    wake_one(args.pool, queue)
  else
    call('ZREM', ready_of(args.pool, queue), queue)
  end
  if #entries > 0 then call('SADD', me .. ':held', queue) end
  return entries, more
end

if args.top_up then
  local entries, more = claim(args.top_up, args.room, false)
  for _, lane in ipairs(args.lanes) do more = more or call('EXISTS', pool .. ':ready:' .. lane) == 1 end
  return {now, args.top_up, entries, {}, more and 1 or 0}
end

call('SREM', pool .. ':idle', args.consumer)
local cold = {}
for _, lane in ipairs(args.lanes) do
  local ready = pool .. ':ready:' .. lane
  local skipped = 0
  while true do
    local head = call('ZRANGE', ready, skipped, skipped, 'WITHSCORES')
    local queue = head[1]
    if not queue then break end
    local room = tonumber(call('HGET', me .. ':loaded', uid_of(queue)))
    if string.find(args.full, uid_of(queue), 1, true) then
      skipped = skipped + 1
      wake_one(args.pool, queue)
    elseif room then
      local entries = claim(queue, room, true)
      if #entries > 0 then
        -- A queue that was empty or cold has saved up no turns.
        local turn = math.max(tonumber(head[2]), tonumber(call('HGET', pool .. ':clock', lane)) or 0)
        call('HSET', pool .. ':clock', lane, turn)
        call('PEXPIRE', pool .. ':clock', 60000)
        call('HSET', stream_of(queue) .. ':state', 'turn', turn)
        return {now, queue, entries, cold}
      end
    else
      skipped = skipped + 1
      cold[#cold + 1] = uid_of(queue)
      if skipped <= 8 then wake_one(args.pool, queue, true) end
    end
  end
end
call('DEL', P .. 'wake:' .. args.consumer)
call('SADD', pool .. ':idle', args.consumer)
return {now, '', {}, cold}
