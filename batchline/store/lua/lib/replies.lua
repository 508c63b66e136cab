-- Sends a message to a web process's reply list.

--#include lib/volatile.lua

-- keys.py has the same value.
local REPLY_MS = '30000'

local function send_reply(address, message)
  local key = P .. 'replies:' .. address
  volatile('RPUSH', key, message)
  volatile('PEXPIRE', key, REPLY_MS)
end
