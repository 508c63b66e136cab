-- Takes a request out of an entry, which it may share with others.

--#include lib/drop.lua
--#include lib/entry_state.lua

-- Marks the request's items as abandoned, or drops the entry if no other request is left in it.
local function leave_entry(queue, id, request)
  local entry = get_entry(queue, id)
  if entry and entry.requests == 1 then
    drop_entry(queue, id)
  elseif entry then
    entry.requests = entry.requests - 1
    entry.abandoned = (entry.abandoned or '') .. ' ' .. request
    put_entry(queue, id, entry)
  end
end
