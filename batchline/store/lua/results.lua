-- Writes the results of stored requests. It runs alone for large results, and otherwise as the
-- first part of settle_stored.lua.

--#include lib/stored_requests.lua

store_results(args.stored, next_value)
