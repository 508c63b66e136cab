-- Returns the depth of every queue and the report of every live consumer, for metrics and status.

--#include lib/entry_state.lua
--#include lib/queue_names.lua

local queues = {}
for _, queue in ipairs(args.queues and call('SMEMBERS', P .. 'queues') or {}) do
  local stream = stream_of(queue)
  local state = call('HMGET', stream .. ':state', 'version', 'pool', 'items', 'bytes')
  local head = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  local age = head and now - get_entry(queue, head[1]).since or 0
  -- After a restart, a volatile queue has no counts.
  if state[1] then queues[#queues + 1] = {queue, state[1], state[2], state[3], state[4], age} end
end

local consumers = {}
for _, consumer in ipairs(call('ZRANGE', P .. 'consumers', now, '+inf', 'BYSCORE')) do
  local key = P .. 'consumer:' .. consumer
  local report = call('HGET', key, 'report')
  if report then consumers[#consumers + 1] = {report, call('HKEYS', key .. ':loaded')} end
end
return {queues, consumers}
