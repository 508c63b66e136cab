-- Wakes idle consumers, each of which blocks on a list of its own.

--#include lib/queue_names.lua

local function wake(consumer) call('RPUSH', P .. 'wake:' .. consumer, '1') end

-- Wakes one idle consumer of the pool, by preference one that has the queue's version loaded.
-- With `only_warm`, it wakes no other.
local function wake_one(pool, queue, only_warm)
  local idle_key = P .. 'pool:' .. pool .. ':idle'
  local idle = call('SMEMBERS', idle_key)
  local chosen = not only_warm and idle[1]
  for _, consumer in ipairs((only_warm or idle[2]) and idle or {}) do
    if call('HEXISTS', P .. 'consumer:' .. consumer .. ':loaded', uid_of(queue)) == 1 then
      chosen = consumer
      break
    end
  end
  if chosen then
    call('SREM', idle_key, chosen)
    wake(chosen)
  end
end
