-- Put before every script. A script serves a batch of requests, and answers with pairs of a
-- request's number and its outcome, leaving out those that went the usual way. Calls are
-- protected, so that one bad key fails only its own request.
local outcomes = {}

local function report(i, outcome)
  if outcome then
    outcomes[#outcomes + 1] = i
    outcomes[#outcomes + 1] = outcome
  end
end
