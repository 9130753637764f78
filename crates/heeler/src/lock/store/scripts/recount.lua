-- KEYS: lock. ARGV: owner, extension, hold count. Outcomes as for a renewal.
for i = 1, #KEYS do
  local key, owner = KEYS[i], ARGV[3 * i - 2]
  local outcome = redis.pcall('hexists', key, owner)
  if outcome == 1 then
    outcome = extend(key, ARGV[3 * i - 1])
    -- The count is only for show, so a server too full to take it fails nothing.
    redis.pcall('hset', key, owner, ARGV[3 * i])
  end
  report(i, outcome)
end
return outcomes
