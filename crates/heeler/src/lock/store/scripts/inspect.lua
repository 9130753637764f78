-- Usual outcome: no such key. Otherwise owner, hold count and time left, or 0 for a key of
-- another shape, which is never read in full.
return serve_each(0, function(key)
  local fields = redis.pcall('hlen', key)
  if fields == 0 then return nil end
  if type(fields) == 'table' then return fields end
  if fields > 1 then return 0 end
  local owner = redis.call('hkeys', key)[1]
  if #owner > 256 or redis.call('hstrlen', key, owner) > 10 then return 0 end
  return { owner, redis.call('hget', key, owner), redis.call('pttl', key) }
end)
