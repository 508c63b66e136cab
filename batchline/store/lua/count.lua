-- Adds a process's counts to the totals.

--#include lib/counters.lua

for version, amounts in pairs(args) do count(version, amounts) end
