-- Delivers results, drops their entries and charges the queue for its compute time, in one step.
--
-- With `progress`, it also records how far a suspect entry has got. It returns 0 if that entry is
-- no longer this consumer's, and otherwise 1.

--#include lib/drain_rate.lua
--#include lib/drop.lua
--#include lib/entry_state.lua
--#include lib/put_back.lua
--#include lib/queue_names.lua
--#include lib/ready.lua
--#include lib/replies.lua
--#include lib/volatile.lua
--#include lib/wake.lua

for _, address in ipairs(args.replies) do send_reply(address, next_value()) end
for at = 1, #args.finished, 1000 do
  drop_entries(args.queue, args.finished, at, math.min(at + 999, #args.finished))
end

local stream, write = stream_of(args.queue), writer_of(args.queue)
if args.returned and call('EXISTS', stream) == 1 then
  local mine = {}
  for _, id in ipairs(args.returned) do
    if call('XPENDING', stream, GROUP, id, id, 1, args.consumer)[1] then mine[#mine + 1] = id end
  end
  for _, id in ipairs(args.died and mine or {}) do stop_entry(args.queue, id, true) end
  put_back(stream, mine, 1)
  if mine[1] then mark_ready(args.queue) end
end

local state_key = stream .. ':state'
local state = call('HMGET', state_key, 'pool', 'window', 'window_items', 'drain_rate', 'measured', 'turn')
if state[1] then
  local ready = ready_of(state[1], args.queue)
  local turn = string.format('%.6f', (state[6] or 0) + args.seconds)
  write('HSET', state_key, 'turn', turn)
  local backlog = call('ZSCORE', ready, args.queue)
  if backlog then write('ZADD', ready, turn, args.queue) end

  -- How fast all workers together drain this queue. Only a backlog shows that.
  if not backlog then
    end_backlog(write, state_key, state[2], state[5])
  elseif not state[2] then
    write('HSET', state_key, 'window', now, 'window_items', 0)
  elseif args.ran > 0 and now - state[2] >= 250 then
    local rate = (state[3] + args.ran) / (now - state[2])
    rate = (rate + (state[4] or rate)) / 2
    write('HSET', state_key, 'drain_rate', rate, 'measured', now, 'window', now, 'window_items', 0)
  else
    write('HINCRBY', state_key, 'window_items', args.ran)
  end
end

-- The consumer's next step is to wait for a wake-up, which it gets at once if there is work.
if args.resting_in then
  local pool = P .. 'pool:' .. args.resting_in
  if call('EXISTS', pool .. ':ready:live', pool .. ':ready:background', pool .. ':ready:shadow') > 0 then
    wake(args.consumer)
  else
    volatile('HSET', pool .. ':waiting', args.consumer, '')
  end
end

local progress = args.progress
if progress then
  local entry = get_entry(args.queue, progress.id)
  if not entry or #call('XPENDING', stream, GROUP, progress.id, progress.id, 1, args.consumer) == 0 then
    return 0
  end
  if progress.position ~= (entry.position or 0) then entry.deaths = nil end
  entry.position, entry.running = progress.position, progress.running
  put_entry(args.queue, progress.id, entry)
end
return 1
