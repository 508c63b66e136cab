-- Sends a message to a web process's reply list.

-- keys.py has the same value.
local REPLY_MS = '30000'

local function send_reply(address, message)
  call('RPUSH', P .. 'replies:' .. address, message)
  call('PEXPIRE', P .. 'replies:' .. address, REPLY_MS)
end
