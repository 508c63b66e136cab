-- Marks requests whose callers no longer wait.
-- An entry that nobody waits for is dropped.

--#include lib/drop.lua
--#include lib/entry_state.lua

for _, abandoned in ipairs(args) do
  local queue, id, request = unpack(abandoned)
  local entry = get_entry(queue, id)
  if entry and entry.requests == 1 then
    drop_entry(queue, id)
  elseif entry then
    entry.requests = entry.requests - 1
    entry.abandoned = (entry.abandoned or '') .. ' ' .. request
    put_entry(queue, id, entry)
  end
end
