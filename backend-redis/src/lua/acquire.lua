-- Answers with the token if the claim holds, with 0 if it is busy, and if it waits with
-- {token, milliseconds until another claim could expire, 1 if Redisson holds the lock}.

local BUSY = 0

local function enqueue(queue, id, terms, granted_lease, waiting_lease, queues)
  local holds = not queue.first_waiter and has_room(queue, tonumber(string.match(terms, '^%S+')))
  if holds or queues then
    -- Even if the clock has stepped back, tokens must rise along the queue.
    local ahead = queue.first_waiter and last(queue.helper, WAITERS) or queue.holder
    local record = VERSION .. id .. ' ' .. digits(next_token(ahead and ahead.token or 0)) .. ' ' .. terms
    local deadline = now() + (holds and granted_lease or waiting_lease)
    local claim = new_claim(record, holds and HOLDS or LISTENER, deadline)
    add(queue, claim)
    return claim
  end
end

local function place_of(queue, waiter)
  local deadline = waiter.deadline
  for _, entry in ipairs(range(queue.helper, BY_DEADLINE, '2')) do
    local other = decode(entry)
    if other.id ~= waiter.id then
      deadline = math.min(deadline, other.deadline)
      break
    end
  end
  local foreign_deadline = not queue.holder and call('PEXPIRETIME', queue.lock)
  if foreign_deadline and foreign_deadline > 0 then
    deadline = math.min(deadline, foreign_deadline)
  end
  return { waiter.token, math.max(deadline - now(), 0) + 1, foreign_deadline and 1 or 0 }
end

-- `terms` is `<mode> <label>`.
local function acquire(lock, helper, id, terms, granted_lease, waiting_lease, queues)
  if call('EXISTS', lock, helper) == 0 then
    local token = next_token(0)
    call('SET', helper, VERSION .. id .. ' ' .. digits(token) .. ' ' .. terms, 'PX', granted_lease)
    call('HSET', lock, id, '1')
    call('PEXPIRE', lock, granted_lease)
    return token
  end

  local queue = open(lock, helper, sole_record(helper))
  admit(queue)
  local claim = find(queue, id)
  if not claim then
    claim = enqueue(queue, id, terms, granted_lease, waiting_lease, queues)
  elseif claim.state == HOLDS then
    extend(queue, claim, granted_lease, HOLDS)
  elseif waits(claim) then
    extend(queue, claim, waiting_lease, LISTENER)
  end
  close(queue)

  if not claim or claim.state == LINGERS then
    return BUSY
  end
  return claim.state == HOLDS and claim.token or place_of(queue, claim)
end
