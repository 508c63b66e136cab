-- Returns claimed entries to their queue.

--#include lib/queue_names.lua

-- Puts ids[first] and those after it at the front of the queue, in their order.
local function put_back(stream, ids, first)
  for at = #ids, first, -1 do
    call('XCLAIM', stream, GROUP, 'returned', '0', ids[at], 'JUSTID')
    call('LPUSH', stream .. ':returned', ids[at])
  end
end
