-- Marks requests whose callers no longer wait, or only the listed items of them.
-- An entry that nobody waits for is dropped.

--#include lib/drop.lua
--#include lib/entry_state.lua

for _, abandoned in ipairs(args) do
  local queue, id, request, indexes = unpack(abandoned)
  local entry = get_entry(queue, id)
  if entry and indexes[1] then
    entry.skipped = entry.skipped or {}
    entry.skipped[request] = indexes
    put_entry(queue, id, entry)
  elseif entry and entry.requests == 1 then
    drop_entry(queue, id)
  elseif entry then
    entry.requests = entry.requests - 1
    entry.abandoned = (entry.abandoned or '') .. ' ' .. request
    put_entry(queue, id, entry)
  end
end
