-- Adds a failure to the log, which keeps up to 200 lists of 100 failures for a day.

-- `failure` has the fields of Failure, in telemetry/failure_log.py.
local function log_failure(failure)
  local name = string.match(failure.version, '^[^@]*') .. ':' .. failure.code
  local key, day = P .. 'failures:' .. name, 86400
  failure.at_ms = now
  failure.message, failure.path = failure.message:sub(1, 500), failure.path:sub(1, 100)
  if call('LPUSH', key, cjson.encode(failure)) > 100 then call('RPOP', key) end
  call('EXPIRE', key, day)
  if call('ZADD', P .. 'failing', now, name) == 1 and call('ZCARD', P .. 'failing') > 200 then
    call('DEL', P .. 'failures:' .. call('ZPOPMIN', P .. 'failing')[1])
  end
  call('EXPIRE', P .. 'failing', day)
end
