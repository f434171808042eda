-- For wrk: the same churn on etcd. A claim puts a key if it is absent, and a release deletes it.
local headers = { ["Content-Type"] = "application/json" }
local record = string.rep("Z3B1", 100)  -- about the size of our event
local count = 0

function request()
  count = count + 1
  local key = string.format("%s%08d", os.getenv("TOKEN"), math.floor((count + 1) / 2))
  local if_, then_ = '"result":"EQUAL"', '"requestPut":{"key":"' .. key .. '","value":"' .. record .. '"}'
  if count % 2 == 0 then
    if_, then_ = '"result":"GREATER"', '"requestDeleteRange":{"key":"' .. key .. '"}'
  end
  return wrk.format("POST", "/v3/kv/txn", headers, '{"compare":[{"key":"' .. key ..
    '","target":"VERSION","version":0,' .. if_ .. '}],"success":[{' .. then_ .. '}]}')
end

function response() end  -- so that wrk parses replies here too

done = require("result")
