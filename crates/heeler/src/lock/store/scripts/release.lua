-- KEYS: lock. ARGV: owner, channel; and one last argument, 1 to publish on sharded channels too.
-- No owner means announce only, and no channel means do not announce.
-- Usual outcome: released and nobody listens. Above 0: the listeners. 0: not held. -1: released,
-- but the announcement was refused.
local is_sharded = ARGV[#ARGV] == '1'
for i = 1, #KEYS do
  local owner, channel = ARGV[2 * i - 1], ARGV[2 * i]
  local removed = owner == '' and 1 or redis.pcall('hdel', KEYS[i], owner)
  if removed ~= 1 then
    report(i, removed ~= 0 and removed.err:find('WRONGTYPE') and 0 or removed)
  elseif channel ~= '' then
    local listeners = redis.pcall('publish', channel, '0')
    if type(listeners) == 'table' then listeners = -1 end
    if is_sharded then
      local sharded = redis.pcall('spublish', channel, '0')
      if type(sharded) == 'number' then listeners = math.max(listeners, sharded) end
    end
    if listeners ~= 0 then report(i, listeners) end
  end
end
return outcomes
