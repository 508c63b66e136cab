-- Writes the results of stored requests, and ends such requests.

--#include lib/counters.lua
--#include lib/failure_log.lua
--#include lib/leave.lua
--#include lib/pieces.lua
--#include lib/replies.lua

-- The limit on all the results of one request. queue/messages.py has the same value.
local MAX_RESULT_BYTES = 500 * 2^20

-- Logs items that failed. `result` is what is stored for one: packed Outcomes, or ! and a code.
local function log_stored_failure(id, request, indexes, code, result)
  local error = result:sub(1, 1) ~= '!' and cmsgpack.unpack(result)[2][1][4] or {}
  log_failure({
    format = 1, request = id, version = request[2], key = request[5], code = code, items = #indexes,
    message = error[2] or '', path = error[3] or '', indexes = {unpack(indexes, 1, 10)},
  })
end

-- Stores a result for each of these items that has none: the first result wins. Returns the
-- request's fields, the outcome, the number of results stored and whether they were its last.
local function store_items(id, indexes, outcome, next_result)
  local key = P .. 'request:' .. id
  local request = call('HMGET', key, 'open', 'version', 'keep', 'idempotency', 'owner', 'callback',
    'bytes', 'count', 'watchers')
  local open, bytes = tonumber(request[1]) or 0, tonumber(request[7]) or 0
  local results, won, fields, result = {}, {}, {'open', ''}
  for at = 1, #indexes do
    results[at] = next_result()
    bytes = bytes + #results[at]
  end
  if open == 0 then return end
  if outcome == 'ok' and bytes > MAX_RESULT_BYTES then outcome, results = 'invalid_output', {} end
  local all_open = request[1] == request[8]
  for at, index in ipairs(indexes) do
    local field = whole(index)
    result = results[at] or '!too_large'
    if all_open or call('HEXISTS', key, field) == 0 then
      won[#won + 1], fields[#fields + 1], fields[#fields + 2] = index, field, result
    end
  end
  if #won == 0 then return end
  open = open - #won
  fields[2] = whole(open)
  -- `bytes` counts towards the limit. `size` spares request.lua measuring each result.
  if outcome == 'ok' and (open > 0 or all_open) then
    fields[#fields + 1], fields[#fields + 2] = open > 0 and 'bytes' or 'size', whole(bytes)
  end
  in_pieces(call, 'HSET', key, fields)
  if outcome ~= 'ok' then log_stored_failure(id, request, won, outcome, result) end
  if request[6] then call('HINCRBY', P .. 'callback:' .. id, 'items:' .. outcome, #won) end
  return request, outcome, #won, open == 0
end

-- Starts the time for which an ended request is kept, makes its callback due, and adds a notice
-- for each of its watchers.
local function end_request(id, request, notices)
  if request[6] then call('ZADD', P .. 'callbacks', now, id) end
  call('PEXPIRE', P .. 'request:' .. id, request[3])
  if request[4] ~= '' then call('PEXPIRE', P .. 'idempotency:' .. request[4], request[3]) end
  if not request[9] then return end
  for address in string.gmatch(request[9], '%S+') do
    notices[address] = notices[address] or {}
    table.insert(notices[address], '!' .. id)
  end
end

-- Stores results, counts them, and tells the watchers of the requests that they end. Each of
-- `stored` is {id, indexes, outcome}. Nothing else writes a queued item's result.
local function store_results(stored, next_result)
  local counts, notices = {}, {}
  for _, each in ipairs(stored) do
    local id = each[1]
    local request, outcome, items, ended = store_items(id, each[2], each[3], next_result)
    if request then
      local version, field = request[2], 'items:' .. outcome
      local amounts = counts[version] or {}
      counts[version], amounts[field] = amounts, (amounts[field] or 0) + items
    end
    if ended then end_request(id, request, notices) end
  end
  for version, amounts in pairs(counts) do count(version, amounts) end
  for address, messages in pairs(notices) do send_replies(address, messages) end
end

-- Ends every open item with the error `code`, and takes the request out of its queue.
local function close_request(id, code)
  local request = call('HMGET', P .. 'request:' .. id, 'count', 'queue', 'entries', 'open')
  if not request[1] or request[4] == '0' then return end
  local indexes = {}
  for index = 1, tonumber(request[1]) do indexes[index] = index - 1 end
  store_results({{id, indexes, code}}, function() return '!' .. code end)
  for entry in string.gmatch(request[3], '%S+') do leave_entry(request[2], entry, id) end
end
