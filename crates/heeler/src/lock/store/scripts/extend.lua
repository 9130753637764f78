-- Never shortens, so a request that arrives late or twice does no harm. Gives an error or nil.
local function extend(key, millis)
  local left = redis.pcall('pttl', key)
  if type(left) == 'table' then return left end
  if millis == '0' or left > tonumber(millis) then return nil end
  local done = redis.pcall('pexpire', key, millis)
  if done ~= 1 then return done end
end
