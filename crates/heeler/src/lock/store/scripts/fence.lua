-- KEYS: the locks, then their counters. Terms: owner, lease. Outcome: the token as a string, or as
-- for `take`. A lease of 0 asks for a token for a lock that the owner has already.
local time = redis.call('time')
local micros = time[1] .. string.format('%06d', tonumber(time[2]))

-- The clock keeps tokens rising after the counter has been lost.
local function next_token(counter)
  local token = redis.pcall('incr', counter)
  if type(token) == 'table' then return token end
  if token < tonumber(micros) then
    local done = redis.pcall('set', counter, micros)
    return done.err and done or micros
  end
  return redis.pcall('get', counter)
end

return serve_each(2, function(key, owner, millis, _, _, i)
  local counter = KEYS[#KEYS / 2 + i]
  if millis == '0' then
    return redis.pcall('hexists', key, owner) == 1 and next_token(counter) or 0
  end
  local refusal = take(key, owner, millis)
  if refusal then return refusal end
  local token = next_token(counter)
  if type(token) == 'table' then redis.pcall('hdel', key, owner) end
  return token
end)
