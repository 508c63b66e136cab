-- Removes consumers whose lease has run out, drops overdue entries, and deletes idle queues.
-- Returns the removed consumers. Any process may call it: a lease allows one pass per interval.

--#include lib/consumers.lua
--#include lib/delete_queue.lua
--#include lib/drop.lua
--#include lib/queue_names.lua
--#include lib/stored_requests.lua
--#include lib/volatile.lua

if not volatile('SET', P .. 'sweeping', 1, 'NX', 'PX', args.interval) then return {} end

local dead = args.recover and call('ZRANGE', P .. 'consumers', '-inf', now, 'BYSCORE') or {}
for _, consumer in ipairs(dead) do remove_consumer(consumer, true) end

local SAMPLE = 64
-- How many entries one pass looks at and stored requests it closes, since it holds up Redis.
local budget = 2000
for _, queue in ipairs(call('SRANDMEMBER', P .. 'queues', 500)) do
  local stream = stream_of(queue)
  local state = call('HMGET', stream .. ':state', 'items', 'used')
  local empty = (state[1] or '0') == '0'
  if empty and now - (state[2] or 0) > args.idle then delete_queue(queue) end
  -- Deadlines are in no order, so sample, and go on while many in the sample are overdue.
  while not empty and budget > 0 do
    local sample = call('HRANDFIELD', stream .. ':entries', SAMPLE, 'WITHVALUES')
    local overdue = 0
    for at = 1, #sample, 2 do
      local entry = cjson.decode(sample[at + 1])
      if budget > 0 and entry.since + entry.timeout <= now then
        -- First, so that its requests need not leave it one by one.
        drop_entry(queue, sample[at])
        for id in string.gmatch(entry.stored or '', '%S+') do
          close_request(id, 'deadline_exceeded')
          budget = budget - 1
        end
        overdue = overdue + 1
      end
    end
    budget = budget - #sample / 2
    if overdue < SAMPLE / 4 then break end
  end
end
return dead
