-- Answers with the token if the claim holds, with 0 if it is busy, and if it waits with
-- {token, milliseconds until another claim could expire, 1 if Redisson holds the lock}.

local BUSY = 0
local CROWD_PAUSE = 500

local function enqueue(queue, id, terms, granted_lease, waiting_lease, queues)
  local last_waiter = last(queue.helper, WAITERS)
  local holds = not last_waiter and has_room(queue, tonumber(string.match(terms, '^[^ ]+')))
  if holds or queues then
    -- Even if the clock has stepped back, tokens must rise along the queue.
    local ahead = key_of(last_waiter) or queue.holder and queue.holder.token or 0
    local record = VERSION .. id .. ' ' .. digits(next_token(ahead)) .. ' ' .. terms
    local deadline = now + (holds and granted_lease or waiting_lease)
    local claim = new_claim(record, holds and HOLDS or LISTENER, deadline)
    add(queue, claim)
    return claim
  end
end

local function place_of(queue, waiter)
  local earliest, second = unpack(range(queue.helper, BY_DEADLINE, '2'))
  local other = string.find(earliest, waiter.record, 1, true) and second or earliest
  local deadline = math.min(waiter.deadline, key_of(other))
  local foreign_deadline = not queue.holder and call('PEXPIRETIME', queue.lock)
  if foreign_deadline and foreign_deadline > 0 then
    deadline = math.min(deadline, foreign_deadline)
  end
  local pause = math.max(deadline - now, 0) + 1
  if pause < CROWD_PAUSE then
    -- Or one claim with a short lease would keep a whole long queue coming back.
    pause = math.max(pause, math.min(call('ZCARD', queue.helper), CROWD_PAUSE))
  end
  return { waiter.token, pause, foreign_deadline and 1 or 0 }
end

local function acquire(queues, lock, helper, sole, id, terms, granted_lease, waiting_lease)
  local queue = open(lock, helper, sole)
  if queue.has_other_data then
    close(queue)
    refuse_other_data()
  end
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

function verbs.acquire(...)
  return acquire(true, ...)
end

function verbs.try(...)
  return acquire(false, ...)
end
