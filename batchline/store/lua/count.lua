-- Adds a process's counts to the totals.

--#include lib/counters.lua

for version, fields in pairs(args) do
  for field, amount in pairs(fields) do count(version, field, amount) end
end
