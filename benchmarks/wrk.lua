-- Posts the file named by the first argument, and prints the run's figures as a line of JSON.

function init(args)
  local file = assert(io.open(args[1], "rb"))
  wrk.method, wrk.body = "POST", file:read("*a")
  file:close()
  failed, first_failure = 0, ""
end

-- wrk itself counts only statuses from 400 up, and a 200 can hold an item's error.
function response(status, headers, body)
  if status ~= 200 or body:find('"error":', 1, true) then
    failed = failed + 1
    if failed == 1 then first_failure = status .. " " .. body:sub(1, 300) end
  end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary, latency)
  local errors = summary.errors
  io.stderr:write(only_thread:get("first_failure"))
  print(string.format(
    '{"requests":%d,"seconds":%f,"p50_ms":%f,"p99_ms":%f,"failed":%d,"socket_errors":%d}',
    summary.requests, summary.duration / 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    only_thread:get("failed"), errors.connect + errors.read + errors.write + errors.timeout))
end
