-- Answers with the token if the claim holds, with 0 if it is busy, and if it waits with
-- {token, milliseconds until another claim could expire, 1 if Redisson holds the lock}.
function verbs.acquire(lock, helper, sole, verb, id, terms, granted_lease, waiting_lease)
  local BUSY, CROWD_PAUSE = 0, 500

  local queue = open(lock, helper, sole)
  if queue.has_other_data then
    close(queue)
    error(OTHER_DATA, 0)
  end
  admit(queue)
  local claim = find(queue, id)
  if not claim then
    local last_waiter, mode = last(helper, 'w'), string.match(terms, '^[^ ]+')
    local holds = not last_waiter and has_room(queue, mode)
    if holds or verb == 'acquire' then
      -- Even if the clock has stepped back, tokens must rise along the queue.
      local ahead = key_of(last_waiter) or queue.holder and tonumber(queue.holder.token) or 0
      local token = digits(next_token(ahead))
      claim = {
        deadline = format('%015.0f', now + (holds and granted_lease or waiting_lease)),
        state = holds and 'holds' or LISTENER, record = VERSION .. id .. ' ' .. token .. ' ' .. terms,
        id = id, token = token, mode = mode, waits = not holds,
      }
      add(queue, claim)
    end
  elseif claim.waits then
    extend(queue, claim, waiting_lease, LISTENER)
  elseif claim.state == 'holds' then
    extend(queue, claim, granted_lease, 'holds')
  end
  close(queue)

  if not claim or claim.state == 'lingers' then
    return BUSY
  elseif not claim.waits then
    return tonumber(claim.token)
  end
  local earliest = queue.earliest
  local is_current = earliest and earliest.id ~= id and not queue.moved
  local deadline = is_current and math.min(claim.deadline, earliest.deadline) or key_of(nth(helper, 'd', '0'))
  local foreign_deadline = not queue.holder and call('PEXPIRETIME', lock)
  if foreign_deadline and foreign_deadline > 0 then
    deadline = math.min(deadline, foreign_deadline)
  end
  local pause = math.max(deadline - now, 0) + 1
  if pause < CROWD_PAUSE then
    -- Or one claim with a short lease would keep a whole long queue coming back.
    pause = math.max(pause, math.min(call('ZCARD', helper), CROWD_PAUSE))
  end
  return { tonumber(claim.token), pause, foreign_deadline and 1 or 0 }
end

verbs.try = verbs.acquire
