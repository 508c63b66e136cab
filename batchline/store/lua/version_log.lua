-- Adds lines to a version's log, or deletes the log. telemetry/version_logs.py gives the bounds.

local logs, sizes = P .. 'logs', P .. 'logs:bytes'
local key = P .. 'log:' .. args.uid

local function drop(uid)
  call('DEL', P .. 'log:' .. uid)
  call('HINCRBY', sizes, 'all', whole(0 - (call('HGET', sizes, uid) or 0)))
  call('HDEL', sizes, uid)
  call('ZREM', logs, uid)
end

local kind = call('TYPE', key).ok
if args.delete then
  if call('HEXISTS', sizes, args.uid) == 1 then drop(args.uid) end
  -- A string in the stream's place refuses the lines that workers have yet to send.
  call('SET', key, '', 'EX', args.seconds)
  return
end
if kind == 'string' then return end
-- A log that has expired is still counted.
if kind == 'none' then drop(args.uid) end

local grown = 0
for _, line in ipairs(args.lines) do
  call('XADD', key, '*', 'line', line)
  grown = grown + #line
end
local excess = call('XLEN', key) - args.max_lines
if excess > 0 then
  for _, entry in ipairs(call('XRANGE', key, '-', '+', 'COUNT', excess)) do
    grown = grown - #entry[2][2]
  end
  call('XTRIM', key, 'MAXLEN', args.max_lines)
end
call('ZADD', logs, now, args.uid)
call('HINCRBY', sizes, args.uid, whole(grown))
call('HINCRBY', sizes, 'all', whole(grown))
for _, name in ipairs({key, logs, sizes}) do call('EXPIRE', name, args.seconds) end

while tonumber(call('HGET', sizes, 'all')) > args.max_bytes do
  local oldest = call('ZRANGE', logs, 0, 0)[1]
  if not oldest then break end
  drop(oldest)
end
