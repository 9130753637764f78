-- KEYS: lock. ARGV: owner, lease. Usual outcome: taken.
-- Mostly every key is free, and one call finds that out. A key can be in the batch twice.
local all_free = redis.call('exists', unpack(KEYS)) == 0
local seen = {}
for i = 1, #KEYS do
  local key = KEYS[i]
  local outcome
  if all_free and not seen[key] then
    seen[key] = true
    outcome = create(key, ARGV[2 * i - 1], ARGV[2 * i])
  else
    outcome = take(key, ARGV[2 * i - 1], ARGV[2 * i])
  end
  if outcome then report(i, outcome) end
end
return outcomes
