-- Adds a worker's generated pieces to token streams, and tells it which items to stop.
-- An entry of a version with continuous batching holds one item.

--#include lib/entry_state.lua
--#include lib/queue_names.lua
--#include lib/replies.lua

-- Keeps a stream until `resume_ms` after its request's deadline.
local function keep(key, entry)
  local lifetime = math.max(entry.since + entry.timeout - now, 0) + args.resume_ms
  call('PEXPIRE', key, lifetime)
  call('PEXPIRE', key .. ':writers', lifetime)
end

-- Returns the entry's state, if this consumer still has the entry.
local function claimed_entry(id)
  local entry = get_entry(args.queue, id)
  return entry and #call('XPENDING', stream_of(args.queue), GROUP, id, id, 1, args.consumer) > 0
    and entry
end

-- Become an item's only writer, and learn what earlier writers added.
if args.join then
  local key = P .. 'tokens:' .. args.stream
  local entry = claimed_entry(args.join)
  if not entry then return {} end
  local first = call('HSET', key .. ':writers', args.index, args.consumer .. args.join) == 1
  keep(key, entry)
  return first and {} or call('LRANGE', key, 0, -1)
end

-- Add a tick's pieces. Returns for each entry: 0 to go on, 1 if it is no longer this consumer's,
-- and 2 if nobody wants its result.
local verdicts, told = {}, {}
for position, item in ipairs(args.items) do
  local id, stream, index, added = unpack(item)
  local key = P .. 'tokens:' .. stream
  local pieces = {}
  for at = 1, added do pieces[at] = next_value() end
  local entry = claimed_entry(id)
  verdicts[position] = 0
  if not entry then
    verdicts[position] = 1
  elseif entry.reply and call('EXISTS', P .. 'web:' .. entry.reply) == 0 then
    verdicts[position] = 2
  elseif stream ~= '' and call('HGET', key .. ':writers', index) ~= args.consumer .. id then
    verdicts[position] = 2
  elseif added > 0 then
    for _, piece in ipairs(pieces) do call('RPUSH', key, piece) end
    keep(key, entry)
    if entry.reply and not told[stream] then send_reply(entry.reply, '!' .. stream) end
    told[stream] = true
  end
end
return verdicts
