-- Runs ahead of settle.lua when some results are those of stored requests.

for _, stored in ipairs(args.stored) do store_results(stored[1], stored[2], stored[3], next_value) end
