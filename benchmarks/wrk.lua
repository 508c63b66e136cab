-- Arguments: a folder, the number of bodies in it, of connections, of seconds, and any paths.
-- Posts the bodies and paths in turn for that long, then waits for the replies that are still due,
-- so that a batch under way counts in full. Prints some replies, then the figures, a line each.

local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, nanoseconds; } moment;
  int clock_gettime(int clock, moment *now);
  int usleep(unsigned microseconds);
  int getpid(void);
  int kill(int pid, int signal);
]])
local MONOTONIC, SIGINT, moment = 1, 2, ffi.new("moment")

local function now()
  ffi.C.clock_gettime(MONOTONIC, moment)
  return tonumber(moment.seconds) + tonumber(moment.nanoseconds) / 1e9
end

local requests, sent, answered, next_sample = {}, 0, 0, 1
local open, seconds, began

function init(args)
  local bodies, paths = tonumber(args[2]), #args - 4
  open, seconds = tonumber(args[3]), tonumber(args[4])
  for n = 0, math.max(bodies, paths) - 1 do
    local file = assert(io.open(args[1] .. "/" .. n % bodies, "rb"))
    requests[n + 1] = wrk.format("POST", args[5 + n % paths], nil, file:read("*a"))
    file:close()
  end
  failed, first_failure, samples, elapsed = 0, "", "", 0
end

function request()
  -- wrk asks once to try the script, and next when it has connected. Event loops that accept one
  -- connection a turn get the time to do so, or the wait would count as the first requests' latency.
  if sent == 1 then
    ffi.C.usleep(30000 + 300 * open)
    began = now()
  end
  if answered == 0 or now() - began < seconds then
    sent = sent + 1
    return requests[sent % #requests + 1]
  end
  open = open - 1
  if open == 0 then
    elapsed = now() - began
    ffi.C.kill(ffi.C.getpid(), SIGINT)
  end
  return ""
end

-- wrk itself counts only statuses from 400 up, and a 200 can hold an item's error.
function response(status, headers, body)
  answered = answered + 1
  if status ~= 200 or body:find('"error":', 1, true) then
    failed = failed + 1
    if failed == 1 then first_failure = status .. " " .. body:sub(1, 300) end
  elseif answered >= next_sample then
    samples = samples .. "reply " .. body:gsub("%s", " ") .. "\n"
    next_sample = next_sample * 2
  end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary, latency)
  local errors = summary.errors
  io.stderr:write(only_thread:get("first_failure"))
  io.write(only_thread:get("samples"))
  print(string.format(
    '{"requests":%d,"seconds":%f,"p50_ms":%f,"p99_ms":%f,"failed":%d,"socket_errors":%d}',
    summary.requests, only_thread:get("elapsed"),
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    only_thread:get("failed"), errors.connect + errors.read + errors.write + errors.timeout))
end
