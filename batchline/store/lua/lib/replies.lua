-- Sends a message to a web process's reply list.

--#include lib/volatile.lua

-- How long replies wait for a web process.
local REPLY_MS = '30000'

local function send_reply(address, message)
  local key = P .. 'replies:' .. address
  volatile('RPUSH', key, message)
  volatile('PEXPIRE', key, REPLY_MS)
end
