-- For wrk: claim one GPU, and release each claim that comes back. The echo sees only claims.
local headers = {
  ["Authorization"] = "Bearer " .. os.getenv("TOKEN"),
  ["Content-Type"] = "application/json",
}
local claim
local held = {}

function init()
  claim = wrk.format("POST", "/v1/claims", headers, '{"gpus":1}')
end

function request()
  local id = table.remove(held)
  if id then
    return wrk.format("POST", "/v1/claims/" .. id .. "/release", headers, "")
  end
  return claim
end

function response(status, _, body)
  if status == 201 then
    table.insert(held, body:match('"id":"(%x+)"'))
  end
end

done = require("result")
