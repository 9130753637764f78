-- KEYS: lock. ARGV: owner, extension. Usual outcome: still held. 0: not held.
for i = 1, #KEYS do
  local outcome = redis.pcall('hexists', KEYS[i], ARGV[2 * i - 1])
  if outcome == 1 then outcome = extend(KEYS[i], ARGV[2 * i]) end
  if outcome then report(i, outcome) end
end
return outcomes
