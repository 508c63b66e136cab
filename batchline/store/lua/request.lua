-- Reports on stored requests, after closing those that are cancelled or overdue.
--
-- For each look it returns {open items, milliseconds left, size in bytes, values}, or nil if the
-- owner has no such request. `values` are the header and each item's result, if they are small.
-- While items are open, a `watcher` is registered to hear of the end, and gets no size or values.

--#include lib/stored_requests.lua
--#include lib/volatile.lua

-- A larger request is read by its caller, who first reserves the memory.
local SMALL_BYTES, SMALL_ITEMS = 2^14, 1000
-- The header of so few items is not worth measuring, since their ids are short.
local FEW_ITEMS = 8

local function look(id, owner, watcher, cancel)
  local key = P .. 'request:' .. id
  local request = call('HMGET', key, 'owner', 'deadline', 'open', 'count', 'size', 'watchers')
  if request[1] ~= owner then return false end

  local left, open, items = request[2] - now, tonumber(request[3]), tonumber(request[4])
  if open > 0 and (left <= 0 or cancel) then
    close_request(id, left <= 0 and 'deadline_exceeded' or 'cancelled')
    open = 0
  end
  if open > 0 and watcher then
    local watchers = request[6] or ''
    if not string.find(watchers, watcher, 1, true) then
      volatile('HSET', key, 'watchers', watchers .. ' ' .. watcher)
    end
    return {open, left, 0, false}
  end
  local fields, size = {'header', '0'}, tonumber(request[5])
  for index = 2, items do fields[index + 1] = whole(index - 1) end
  if not size then
    size = 0
    for _, field in ipairs(fields) do size = size + call('HSTRLEN', key, field) end
  elseif items > FEW_ITEMS then
    size = size + call('HSTRLEN', key, 'header')
  end
  local small = size <= SMALL_BYTES and items <= SMALL_ITEMS
  return {open, left, size, small and call('HMGET', key, unpack(fields))}
end

local reports = {}
for at, asked in ipairs(args) do reports[at] = look(unpack(asked)) end
return reports
