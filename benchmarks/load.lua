-- The script of wrk: POST each line of a file in turn. SENT in a line becomes the microseconds since `epoch`.
local ffi = require("ffi")
ffi.cdef("typedef struct { long seconds; int microseconds, padding; } moment; int gettimeofday(moment *, void *);")
local now, bodies, requests, turn, epoch = ffi.new("moment"), {}, {}, 0, nil

local function post(body)
  return wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body)
end

function init(arguments)
  epoch = tonumber(arguments[2])
  for line in io.lines(arguments[1]) do
    table.insert(bodies, line)
    table.insert(requests, not line:find("SENT") and post(line))
  end
end

function request()
  turn = turn % #bodies + 1
  if requests[turn] then
    return requests[turn]
  end
  ffi.C.gettimeofday(now, nil)
  local sent = (tonumber(now.seconds) - epoch) * 1e6 + now.microseconds
  return post((bodies[turn]:gsub("SENT", string.format("%d", sent))))
end

function done(summary, latency)
  local errors = summary.errors
  print(summary.requests - errors.status, errors.connect + errors.read + errors.write,
    latency:percentile(50), latency:percentile(99))
end
