-- Adds the failures that a process has gathered to the failure log.

--#include lib/failure_log.lua

for _, failure in ipairs(args) do log_failure(failure) end
