-- Reads and writes an entry's state, the JSON that is kept beside its body.

--#include lib/queue_names.lua

-- Returns false if the entry has been dropped.
local function get_entry(queue, id)
  local entry = call('HGET', stream_of(queue) .. ':entries', id)
  return entry and cjson.decode(entry)
end

local function put_entry(queue, id, entry)
  call('HSET', stream_of(queue) .. ':entries', id, cjson.encode(entry))
end
