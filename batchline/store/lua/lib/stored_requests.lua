-- Writes the results of stored requests, and ends such requests.

--#include lib/counters.lua
--#include lib/drop.lua
--#include lib/failure_log.lua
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

-- Stores a result for each item that has none: the first result wins. With the last item, it tells
-- the request's watchers and makes its callback due. Nothing else writes a queued item's result.
local function store_results(id, indexes, outcome, next_result)
  local key = P .. 'request:' .. id
  local request = call('HMGET', key, 'open', 'version', 'keep', 'idempotency', 'owner', 'callback',
    'bytes')
  local open, bytes = tonumber(request[1]) or 0, tonumber(request[7]) or 0
  local results, won, result = {}, {}
  for at = 1, #indexes do
    results[at] = next_result()
    bytes = bytes + #results[at]
  end
  if outcome == 'ok' and bytes > MAX_RESULT_BYTES then outcome, results = 'invalid_output', {} end
  for at, index in ipairs(indexes) do
    result = results[at] or '!too_large'
    if open > 0 and call('HSETNX', key, index, result) == 1 then won[#won + 1] = index end
  end
  if #won == 0 then return end
  if outcome == 'ok' and open > #won then call('HSET', key, 'bytes', whole(bytes)) end
  if outcome ~= 'ok' then log_stored_failure(id, request, won, outcome, result) end
  count(request[2], {['items:' .. outcome] = #won})
  if request[6] then call('HINCRBY', P .. 'callback:' .. id, 'items:' .. outcome, #won) end
  if call('HINCRBY', key, 'open', -#won) > 0 then return end
  if request[6] then call('ZADD', P .. 'callbacks', now, id) end
  call('PEXPIRE', key, request[3])
  if request[4] ~= '' then call('PEXPIRE', P .. 'idempotency:' .. request[4], request[3]) end
  for _, address in ipairs(call('SMEMBERS', key .. ':watchers')) do send_reply(address, '!' .. id) end
  call('DEL', key .. ':watchers')
end

-- Ends every open item with the error `code`, and takes the request out of its queue.
local function close_request(id, code)
  local request = call('HMGET', P .. 'request:' .. id, 'count', 'queue', 'entries', 'open')
  if not request[1] or request[4] == '0' then return end
  local indexes = {}
  for index = 1, tonumber(request[1]) do indexes[index] = index - 1 end
  store_results(id, indexes, code, function() return '!' .. code end)
  for entry in string.gmatch(request[3], '%S+') do drop_entry(request[2], entry) end
end
