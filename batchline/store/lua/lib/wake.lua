-- Wakes idle consumers, each of which blocks on a list of its own.

--#include lib/queue_names.lua
--#include lib/volatile.lua

local function wake(consumer)
  local key = P .. 'wake:' .. consumer
  if volatile('RPUSH', key, '1') > 1 then volatile('LPOP', key) end
end

-- Wakes one idle consumer of the pool, by preference one that has the queue's version loaded.
-- With `only_warm`, it wakes no other. One that can run no more of the version is left to wait.
local function wake_one(pool, queue, only_warm)
  local waiting_key, uid = P .. 'pool:' .. pool .. ':waiting', uid_of(queue)
  local waiting, idle = call('HGETALL', waiting_key), {}
  for at = 1, #waiting, 2 do
    if not string.find(waiting[at + 1], uid, 1, true) then idle[#idle + 1] = waiting[at] end
  end
  local chosen = not only_warm and idle[1]
  for _, consumer in ipairs((only_warm or idle[2]) and idle or {}) do
    if call('HEXISTS', P .. 'consumer:' .. consumer .. ':loaded', uid) == 1 then
      chosen = consumer
      break
    end
  end
  if chosen then
    volatile('HDEL', waiting_key, chosen)
    wake(chosen)
  end
end
