-- Returns the results of some items of a stored request for the prediction log, and only once.
--
-- Returns {header, a result for each index}; 'open' while an item has none; 'taken' if they have
-- been returned before; or nil if the request has expired. The items are those of one entry's part.

local key = P .. 'request:' .. args.id
local found = {call('HGET', key, 'header')}
if not found[1] then return nil end
for _, index in ipairs(args.indexes) do
  if call('HEXISTS', key, index) == 0 then return 'open' end
end
if call('HSETNX', key, 'logged:' .. args.indexes[1], 1) == 0 then return 'taken' end
for at, index in ipairs(args.indexes) do found[at + 1] = call('HGET', key, index) end
return found
