-- After the counter, KEYS has each request's lock and helper key. After the prelude's three, ARGV
-- has each request's verb and arguments. The answer has an item for each request.

local ARITY = { acquire = 4, try = 4, renew = 4, release = 2, inspect = 0 }

local verbs
local function serve(lock, helper, verb, ...)
  local answer, sole = serve_alone(lock, helper, verb, ...)
  if answer then
    return answer
  end
  verbs = verbs or define_verbs()
  return verbs[verb](lock, helper, sole, verb, ...)
end

local answers, at = {}, 4
for key = 2, #KEYS, 2 do
  local last = at + ARITY[ARGV[at]]
  local ok, answer = pcall(serve, KEYS[key], KEYS[key + 1], unpack(ARGV, at, last))
  answers[key / 2] = ok and answer or { err = type(answer) == 'table' and answer.err or answer }
  at = last + 1
end
save_last_token()
return answers
