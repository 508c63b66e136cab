-- Charges API keys for requests that another Redis is to queue. A negative number is a refund.
-- Returns 1 for each charge that its key's rate allows, and otherwise 0.

--#include lib/rate.lua

local allowed = {}
for position, asked in ipairs(args) do
  local full_at = full_after(unpack(asked))
  if full_at then charge(asked[1], full_at) end
  allowed[position] = full_at and 1 or 0
end
return allowed
