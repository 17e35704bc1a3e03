-- One lock's queue during one request: `open`, change it, `admit`, `close`. Each step costs
-- O(log n) for every claim that it moves.

local SHARED, EXCLUSIVE = '-1', '0'

local now = math.floor(now_micros() / 1000)

local function add(queue, claim)
  index(queue.helper, claim, true)
  claim.is_removed = nil
  if not claim.waits then
    local hold_count = claim.state == 'holds' and '1' or '0'
    queue.holders = queue.holders + call('HSET', queue.lock, claim.id, hold_count)
    queue.holder, queue.holders_changed = claim, true
  end
end

-- Whether the claim still counted: a holder does so only while the lock's hash has its field.
local function remove(queue, claim)
  index(queue.helper, claim, false)
  queue.moved, claim.is_removed = true, true
  if claim.waits then
    return true
  end
  local removed = call('HDEL', queue.lock, claim.id)
  queue.holders, queue.holders_changed = queue.holders - removed, true
  return removed == 1
end

local function extend(queue, claim, lease, state)
  index(queue.helper, claim, false)
  claim.deadline, claim.state = format('%015.0f', math.max(claim.deadline, now + lease)), state
  index(queue.helper, claim, true)
  queue.holders_changed = queue.holders_changed or not claim.waits
end

-- A holder that someone erased from the hash is dropped, and not found.
local function find(queue, id)
  if queue.holder and queue.holder.id == id then
    return queue.holder
  end
  local claim = decode(nth(queue.helper, 'i' .. id .. ' ', '0'))
  if claim and not claim.waits and call('HEXISTS', queue.lock, id) == 0 then
    remove(queue, claim)
    return nil
  end
  return claim
end

-- Whether the hash has fields that are no lock's. If so, our expiry is taken off it.
local function protect_other_data(queue)
  local lock, holder = queue.lock, queue.holder
  if not holder then
    return queue.holders > 0 and call('PEXPIRETIME', lock) == -1
  end
  -- The fields are read only if they outnumber our holders, of whom there can be thousands.
  if queue.holders == 1 or nth(queue.helper, 'h', queue.holders - 1) then
    return false
  end
  local fields = call('HGETALL', lock)
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    -- Redisson's read-write lock adds `mode` and `<id>:write`, and relies on their expiry.
    local is_lock_field = string.find(field, '^%x+%-%x+%-%x+%-%x+%-%x+:%-?%d+')
      or field == 'mode' and (value == 'read' or value == 'write')
    if not is_lock_field then
      -- In milliseconds. The server reads its clock anew for `PEXPIRE`, so an expiry can miss its deadline.
      local tolerance = 1000
      -- An expiry that is not our holder's was set by the data's owner, and stays. A failure must
      -- not stop the request, which has yet to set the helper key's expiry.
      if math.abs(call('PEXPIRETIME', lock) - holder.deadline) < tolerance then
        redis.pcall('PERSIST', lock)
      end
      return true
    end
  end
  return false
end

-- Drops the claims that have expired, and the holders that someone erased from the hash.
-- `queue.holder` is then our holder that expires last; a lock that is held without one is Redisson's.
local function open(lock, helper, sole)
  local queue = { lock = lock, helper = helper, holders = call('HLEN', lock) }
  local earliest
  if sole then
    earliest = decode_sole(helper, sole)
    call('DEL', helper)
    index(helper, earliest, true)
  else
    earliest = earliest_indexed(helper)
  end
  while earliest and tonumber(earliest.deadline) < now do
    remove(queue, earliest)
    earliest = decode(nth(helper, 'd', '0'))
  end
  local is_only_holder = earliest and not earliest.waits and earliest.mode == EXCLUSIVE
  local holder = earliest and (is_only_holder and earliest or decode(last(helper, 'h')))
  queue.old_expiry = holder and holder.deadline or math.huge
  while holder and call('HEXISTS', lock, holder.id) == 0 do
    remove(queue, holder)
    holder = decode(last(helper, 'h'))
  end
  queue.holder, queue.earliest = holder, earliest
  queue.has_other_data = protect_other_data(queue)
  return queue
end

-- The grant rule, for a claim that has only holders ahead of it.
local function has_room(queue, mode)
  if queue.holders == 0 then
    return true
  end
  local same_mode = mode ~= EXCLUSIVE and queue.holder and queue.holder.mode == mode
  return same_mode and not queue.has_other_data and (mode == SHARED or queue.holders < tonumber(mode))
end

-- Hands the lock to those whose turn it is. They keep their deadlines, so the dead gain no time.
local function admit(queue)
  while has_room(queue, queue.holder and queue.holder.mode) do
    local waiter = decode(nth(queue.helper, 'w', '0'))
    if not waiter or not has_room(queue, waiter.mode) then
      return
    end
    local listener = waiter.state
    remove(queue, waiter)
    waiter.state, waiter.waits = 'holds', false
    add(queue, waiter)
    -- Last, because a node that is giving up the slot refuses to create the hash anew. A waiter
    -- that is not told gets in at its next refresh, so a failure must not fail the request.
    redis.pcall('PUBLISH', CHANNEL_PREFIX .. listener, waiter.id .. ' ' .. waiter.token)
  end
end

local function close(queue)
  local helper, holder = queue.helper, queue.holder
  -- With an exclusive holder there is no other to look for.
  local only_holder = holder and holder.mode == EXCLUSIVE and not holder.is_removed
  local expiry = queue.holders_changed and not queue.has_other_data
    and (only_holder and tonumber(holder.deadline) or key_of(last(helper, 'h')))
  if expiry then
    call('PEXPIRE', queue.lock, digits(math.max(expiry - now, 1)))
  end
  local latest = key_of(last(helper, 'd'))
  if latest then
    call('PEXPIRE', helper, digits(math.max(latest - now, 1)))
  end
  if not queue.moved then
    return
  end
  -- What is left of a minimum hold may end before the deadline that waiters were given.
  local may_linger = latest and not (only_holder and holder.state == 'holds')
  local waiter = may_linger and nth(helper, 'r', '0') and decode(nth(helper, 'w', '0'))
  if waiter then
    redis.pcall('PUBLISH', CHANNEL_PREFIX .. waiter.state, waiter.id)
  end
  -- Redisson's waiters sleep until the expiry that they last saw.
  if queue.holders == 0 or expiry and expiry < tonumber(queue.old_expiry) then
    wake_redisson(queue.lock)
  end
end

local verbs = {}
