-- Marks requests whose callers no longer wait.
-- An entry that nobody waits for is dropped.

--#include lib/leave.lua

for _, abandoned in ipairs(args) do leave_entry(unpack(abandoned)) end
