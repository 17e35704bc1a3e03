-- After the counter, KEYS has each request's lock and helper key. After the prelude's three, ARGV
-- has each request's verb and arguments. The answer has an item for each request.

local answers, at = {}, 4
for key = 2, #KEYS, 2 do
  local lock, helper, verb = KEYS[key], KEYS[key + 1], ARGV[at]
  local ok, answer
  if verb == 'acquire' or verb == 'try' then
    ok, answer = pcall(acquire, lock, helper,
      ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4], verb == 'acquire')
    at = at + 5
  elseif verb == 'release' then
    ok, answer = pcall(release, lock, helper, ARGV[at + 1], ARGV[at + 2])
    at = at + 3
  elseif verb == 'renew' then
    ok, answer = pcall(renew, lock, helper, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4])
    at = at + 5
  else
    ok, answer = pcall(inspect, lock, helper)
    at = at + 1
  end
  answers[key / 2] = ok and answer or { err = type(answer) == 'table' and answer.err or answer }
end
save_last_token()
return answers
