-- Terms: owner, extension, hold count. Outcomes as for a renewal.
return serve_each(3, function(key, owner, millis, count)
  local is_ours = redis.pcall('hexists', key, owner)
  if is_ours ~= 1 then return is_ours end
  local failure = extend(key, millis)
  -- The count is only for show, so a server too full to take it fails nothing.
  redis.pcall('hset', key, owner, count)
  return failure
end)
