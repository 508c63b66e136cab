-- Sends messages to a web process's reply list.

--#include lib/pieces.lua
--#include lib/volatile.lua

-- How long replies wait for a web process.
local REPLY_MS = '30000'

local function send_replies(address, messages)
  local key = P .. 'replies:' .. address
  in_pieces(volatile, 'RPUSH', key, messages)
  volatile('PEXPIRE', key, REPLY_MS)
end

local function send_reply(address, message) send_replies(address, {message}) end
