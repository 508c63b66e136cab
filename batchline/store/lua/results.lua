-- Writes the results of stored requests: ahead of settle.lua or, if they are large, by itself.

for _, stored in ipairs(args.stored) do store_results(stored[1], stored[2], stored[3], next_value) end
