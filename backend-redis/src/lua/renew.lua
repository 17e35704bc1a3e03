-- Answers 1 if the claim was extended, and 0 if it no longer holds.
-- A success always writes, because WAIT covers only what its own connection wrote.
function verbs.renew(lock, helper, sole, _, id, token, lease, hold_count)
  local queue = open(lock, helper, sole)
  admit(queue)
  local claim = find(queue, id)
  local holds = claim and claim.state == 'holds' and claim.token == token
  if holds and queue.has_other_data then
    -- The claim stays until it is released, so nobody gets in while its guard is valid.
    close(queue)
    error(OTHER_DATA, 0)
  elseif holds then
    extend(queue, claim, lease, 'holds')
    call('HSET', lock, id, hold_count)
  end
  close(queue)
  return holds and 1 or 0
end
