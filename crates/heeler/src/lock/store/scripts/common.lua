-- Put before every script. A script serves a batch of requests. KEYS has their keys, and ARGV has
-- runs of like requests: their number, and then the terms that they share. The answer is pairs of a
-- request's number and its outcome, leaving out those that went the usual way. Calls are
-- protected, so that one bad key fails only its own request.
local function serve_each(terms, serve)
  local outcomes, done = {}, 0
  for run = 1, #ARGV, terms + 1 do
    local last, a, b, c, d = done + ARGV[run], unpack(ARGV, run + 1, run + terms)
    for i = done + 1, last do
      local outcome = serve(KEYS[i], a, b, c, d, i)
      if outcome then
        outcomes[#outcomes + 1] = i
        outcomes[#outcomes + 1] = outcome
      end
    end
    done = last
  end
  return outcomes
end
