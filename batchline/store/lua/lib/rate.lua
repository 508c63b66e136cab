-- Keeps an API key to its rate. Redis holds the time at which its allowance is next full.

--#include lib/volatile.lua

-- Returns that time with `requests` more, or false if they are more than the allowance has left.
local function full_after(key, requests, rate)
  local full_at = tonumber(call('GET', P .. 'rate:' .. key)) or 0
  full_at = math.max(full_at, now) + requests * 1000 / rate
  return (requests < 0 or full_at - now <= 1000.5) and full_at
end

local function charge(key, full_at) volatile('SET', P .. 'rate:' .. key, full_at, 'PX', 2000) end
