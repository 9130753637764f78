-- Terms: owner, extension. Usual outcome: still held. 0: not held.
return serve_each(2, function(key, owner, millis)
  local is_ours = redis.pcall('hexists', key, owner)
  if is_ours ~= 1 then return is_ours end
  -- From Redis 7, one command does it.
  if millis ~= '0' and redis.pcall('pexpire', key, millis, 'gt') == 1 then return nil end
  return extend(key, millis)
end)
