-- Writes the results of stored requests. It runs alone for large results, and otherwise as the
-- first part of settle_stored.lua.

--#include lib/stored_requests.lua

for _, stored in ipairs(args.stored) do
  store_results(stored[1], stored[2], stored[3], next_value)
end
