-- One lock's queue during one request: `open`, change it, `admit`, `close`. Each step costs
-- O(log n) for every claim that it moves.

local SHARED, EXCLUSIVE = -1, 0

-- In milliseconds. The server reads its clock anew for `PEXPIRE`, so an expiry can miss its deadline.
local EXPIRY_TOLERANCE = 1000

local verbs = {}

local now = math.floor(now_micros() / 1000)

local function add(queue, claim)
  index(queue.helper, claim)
  if not waits(claim) then
    local hold_count = claim.state == HOLDS and '1' or '0'
    queue.holders = queue.holders + call('HSET', queue.lock, claim.id, hold_count)
    queue.holder, queue.holders_changed = claim, true
  end
end

-- Whether the claim still counted: a holder does so only while the lock's hash has its field.
local function remove(queue, claim)
  unindex(queue.helper, claim)
  queue.moved = true
  if waits(claim) then
    return true
  end
  local removed = call('HDEL', queue.lock, claim.id)
  queue.holders, queue.holders_changed = queue.holders - removed, true
  return removed == 1
end

local function extend(queue, claim, lease, state)
  unindex(queue.helper, claim)
  claim.deadline, claim.state = math.max(claim.deadline, now + lease), state
  index(queue.helper, claim)
  queue.holders_changed = queue.holders_changed or not waits(claim)
end

local function was_erased(queue, claim)
  return claim and not waits(claim) and call('HEXISTS', queue.lock, claim.id) == 0
end

local function find(queue, id)
  local claim = decode(first(queue.helper, BY_ID .. id .. ' '))
  if was_erased(queue, claim) then
    remove(queue, claim)
    return nil
  end
  return claim
end

local function never_expires(lock)
  return call('PEXPIRETIME', lock) == -1
end

-- Redisson's read-write lock adds `mode` and `<id>:write`, and relies on their expiry.
local function is_lock_field(field, value)
  return string.find(field, '^%x+%-%x+%-%x+%-%x+%-%x+:%-?%d+')
    or field == 'mode' and (value == 'read' or value == 'write')
end

local function has_other_data(queue)
  if not queue.holder then
    return queue.holders > 0 and never_expires(queue.lock)
  end
  -- The fields are read only if they outnumber our holders, of whom there can be thousands.
  if queue.holders == 1 or range(queue.helper, HOLDERS, '1', queue.holders - 1)[1] then
    return false
  end
  local fields = call('HGETALL', queue.lock)
  for i = 1, #fields, 2 do
    if not is_lock_field(fields[i], fields[i + 1]) then
      return true
    end
  end
  return false
end

-- An expiry that is not our holder's was set by the data's owner, and stays. A failure must not
-- stop the request, which has yet to set the helper key's expiry.
local function keep_other_data(queue)
  local expiry = call('PEXPIRETIME', queue.lock)
  if queue.holder and math.abs(expiry - queue.holder.deadline) < EXPIRY_TOLERANCE then
    redis.pcall('PERSIST', queue.lock)
  end
end

-- Drops the claims that have expired, and the holders that someone erased from the hash.
-- `queue.holder` is then one of our holders; a lock that is held without one is Redisson's.
local function open(lock, helper, sole)
  local queue = { lock = lock, helper = helper, holders = call('HLEN', lock) }
  if sole then
    local claim = new_claim(sole, HOLDS, call('PEXPIRETIME', helper))
    call('DEL', helper)
    index(helper, claim)
  end
  local earliest = earliest_indexed(helper)
  while earliest and key_of(earliest) < now do
    remove(queue, decode(earliest))
    earliest = first(helper, BY_DEADLINE)
  end
  queue.holder = earliest and decode(last(helper, HOLDERS))
  queue.old_expiry = queue.holder and queue.holder.deadline or math.huge
  while was_erased(queue, queue.holder) do
    remove(queue, queue.holder)
    queue.holder = decode(last(helper, HOLDERS))
  end
  queue.has_other_data = has_other_data(queue)
  if queue.has_other_data then
    keep_other_data(queue)
  end
  return queue
end

-- The grant rule, for a claim that has only holders ahead of it.
local function has_room(queue, mode)
  if queue.holders == 0 then
    return true
  end
  local same_mode = mode ~= EXCLUSIVE and queue.holder and queue.holder.mode == mode
  return same_mode and not queue.has_other_data and (mode == SHARED or queue.holders < mode)
end

-- A waiter that is not told gets in at its next refresh, so a failure must not fail the request.
local function tell(listener, message)
  redis.pcall('PUBLISH', CHANNEL_PREFIX .. listener, message)
end

-- Hands the lock to those whose turn it is. They keep their deadlines, so the dead gain no time.
local function admit(queue)
  while has_room(queue, queue.holder and queue.holder.mode) do
    local waiter = decode(first(queue.helper, WAITERS))
    if not waiter or not has_room(queue, waiter.mode) then
      return
    end
    local listener = waiter.state
    remove(queue, waiter)
    waiter.state = HOLDS
    add(queue, waiter)
    -- Last, because a node that is giving up the slot refuses to create the hash anew.
    tell(listener, waiter.id .. ' ' .. digits(waiter.token))
  end
end

local function expire_with(key, entry)
  if entry then
    call('PEXPIRE', key, digits(math.max(key_of(entry) - now, 1)))
  end
end

local function close(queue)
  local longest = queue.holders_changed and not queue.has_other_data and last(queue.helper, HOLDERS)
  expire_with(queue.lock, longest)
  expire_with(queue.helper, last(queue.helper, BY_DEADLINE))
  if queue.moved then
    -- What is left of a minimum hold may end before the deadline that waiters were given.
    local lingering = first(queue.helper, RELEASED)
    local waiter = lingering and decode(first(queue.helper, WAITERS))
    if waiter then
      tell(waiter.state, waiter.id)
    end
    -- Redisson's waiters sleep until the expiry that they last saw.
    if queue.holders == 0 or longest and key_of(longest) < queue.old_expiry then
      wake_redisson(queue.lock)
    end
  end
end
