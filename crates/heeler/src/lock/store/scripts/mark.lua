-- KEYS: mark. ARGV: its new end in Unix milliseconds, or nothing to only read it.
-- Outcome: the server's time in seconds and microseconds, and the mark's end.
local time = redis.call('time')
for i = 1, #KEYS do
  if ARGV[i] ~= '' then
    local left = tonumber(ARGV[i]) - (time[1] * 1000 + math.floor(time[2] / 1000))
    if left > 0 then
      redis.call('set', KEYS[i], ARGV[i], 'px', string.format('%d', left))
    else
      redis.call('del', KEYS[i])
    end
  end
  report(i, { time[1], time[2], redis.call('get', KEYS[i]) })
end
return outcomes
