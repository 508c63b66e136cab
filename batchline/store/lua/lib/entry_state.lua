-- Reads and writes an entry's state, the JSON that is kept beside its body.

--#include lib/queue_names.lua
--#include lib/volatile.lua

-- Returns false if the entry has been dropped.
local function get_entry(queue, id)
  local entry = call('HGET', stream_of(queue) .. ':entries', id)
  return entry and cjson.decode(entry)
end

local function put_entry(queue, id, entry)
  writer_of(queue)('HSET', stream_of(queue) .. ':entries', id, cjson.encode(entry))
end

-- Records that an entry no longer runs. If its process `died` it becomes a suspect, which is claimed
-- alone, and the death counts against an item that was running alone.
local function stop_entry(queue, id, died)
  local entry = get_entry(queue, id)
  if died then
    entry.suspect = true
    if entry.running then entry.deaths = (entry.deaths or 0) + 1 end
  end
  entry.running = nil
  put_entry(queue, id, entry)
end
