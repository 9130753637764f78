-- Terms: owner; the kinds of channel to announce on; what goes before and after the key to make
-- its channel. No owner means announce only.
-- Usual outcome: released and nobody listens. Above 0: the listeners. 0: not held. -1: released,
-- but the announcement was refused.
return serve_each(4, function(key, owner, kinds, before, after)
  local removed = owner == '' and 1 or redis.pcall('hdel', key, owner)
  if removed ~= 1 then return removed ~= 0 and removed.err:find('WRONGTYPE') and 0 or removed end
  if kinds == 'none' then return nil end
  local channel, listeners = before .. key .. after, -1
  if kinds ~= 'sharded' then
    local heard = redis.pcall('publish', channel, '0')
    -- The first test spares most releases a function call.
    if heard == 0 or type(heard) == 'number' then listeners = heard end
  end
  if kinds ~= 'classic' then
    local heard = redis.pcall('spublish', channel, '0')
    if type(heard) == 'number' and heard > listeners then listeners = heard end
  end
  if listeners ~= 0 then return listeners end
end)
