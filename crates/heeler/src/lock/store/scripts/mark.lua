-- Terms: the mark's new end in Unix milliseconds, or nothing to only read it.
-- Outcome: the server's time in seconds and microseconds, and the mark's end.
local time = redis.call('time')
return serve_each(1, function(key, ends)
  if ends ~= '' then
    local left = tonumber(ends) - (time[1] * 1000 + math.floor(time[2] / 1000))
    if left > 0 then
      redis.call('set', key, ends, 'px', string.format('%d', left))
    else
      redis.call('del', key)
    end
  end
  return { time[1], time[2], redis.call('get', key) }
end)
