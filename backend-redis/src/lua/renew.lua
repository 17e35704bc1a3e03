-- Answers 1 if the claim was extended, and 0 if it no longer holds.
-- A success always writes, because WAIT covers only what its own connection wrote.
local function renew(lock, helper, id, token, lease, hold_count)
  local sole = sole_record(helper)
  if starts_with(sole, VERSION .. id .. ' ' .. token .. ' ') and call('HEXISTS', lock, id) == 1 then
    -- A server that is out of memory refuses HSET only as a script's first write.
    call('PEXPIRE', helper, lease, 'GT')
    call('PEXPIRE', lock, lease, 'GT')
    call('HSET', lock, id, hold_count)
    return 1
  end

  local queue = open(lock, helper, sole)
  admit(queue)
  local claim = find(queue, id)
  local holds = claim and claim.state == HOLDS and claim.token == tonumber(token)
  if holds then
    extend(queue, claim, lease, HOLDS)
    call('HSET', lock, id, hold_count)
  end
  close(queue)
  return holds and 1 or 0
end
