-- Removes entries from a queue, and gives their capacity back.

--#include lib/blobs.lua
--#include lib/queue_names.lua
--#include lib/volatile.lua

-- Drops ids[first] to ids[last], since Lua can pass only some thousands of ids to one call.
-- A second drop does nothing, so the counts stay right when an entry is delivered twice.
local function drop_entries(queue, ids, first, last)
  local stream, write = stream_of(queue), writer_of(queue)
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
  write('HDEL', stream .. ':entries', unpack(ids, first, last))
  write('XACK', stream, GROUP, unpack(ids, first, last))
  write('XDEL', stream, unpack(ids, first, last))
  for key, dropped in pairs(items) do
    local own_items, own_bytes = 'items:' .. key, 'bytes:' .. key
    local old = call('HMGET', state, 'items', 'bytes', own_items, own_bytes)
    write('HSET', state, 'items', whole(old[1] - dropped), 'bytes', whole(old[2] - bytes[key]),
      own_items, whole(old[3] - dropped), own_bytes, whole(old[4] - bytes[key]))
  end
end

local function drop_entry(queue, id) drop_entries(queue, {id}, 1, 1) end
