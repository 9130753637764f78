-- The last lock that this call created. Copying it takes another for the same owner and lease in
-- one command in place of three, and only if that one is free.
local model, model_owner, model_millis
local can_copy = true

-- Gives an error or nil.
local function create(key, owner, millis)
  local done = redis.pcall('hset', key, owner, '1')
  if done ~= 1 then return done end
  done = redis.pcall('pexpire', key, millis)
  if done ~= 1 then
    redis.pcall('hdel', key, owner)
    return done
  end
  model, model_owner, model_millis = key, owner, millis
end

-- Gives nil once the owner has the lock, or else an error or the holder's time left.
local function take(key, owner, millis)
  if owner == model_owner and millis == model_millis and can_copy then
    local copied = redis.pcall('copy', model, key)
    if copied == 1 then return nil end
    can_copy = copied == 0
  end
  local left = redis.pcall('pttl', key)
  if left == -2 then return create(key, owner, millis) end
  local is_ours = redis.pcall('hexists', key, owner)
  if is_ours == 1 then return extend(key, millis) end
  if is_ours ~= 0 then return is_ours end
  if left == -1 and (redis.call('hlen', key) > 1 or not tonumber(redis.call('hvals', key)[1])) then
    return redis.error_reply('WRONGTYPE The hash is not a lock')
  end
  return left
end
