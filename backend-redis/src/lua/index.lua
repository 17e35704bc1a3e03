-- The helper key of a lock that has had several claims: a sorted set with equal scores, which is
-- ordered by text and serves as five indexes. Each entry is `<index> <deadline> <state> <record>`:
--
--   i<id>, d<deadline>   every claim
--   h<deadline>          holders
--   w<token>             waiters
--   r                    holders that were released, and linger for their minimum hold
--
-- The state is `holds`, `lingers`, or for a waiter the listener that can wake it. Tokens and
-- deadlines stay text where they can, because turning a number into text is slow.

local NEWER_LAYOUT = 'LAYOUT this lock is stored in a layout newer than version 1; upgrade distlock'
local OTHER_DATA = 'NOTALOCK the hash has fields of another program'

local function decode(entry)
  if not entry then
    return nil
  end
  local deadline, state, record_at, id, token, mode, label_at =
    string.match(entry, '^[^ ]+ (%d+) ([^ ]+) ()1 ([^ ]+) (%d+) (%-?%d+) ()')
  if not id then
    error(NEWER_LAYOUT, 0)
  end
  return {
    deadline = deadline, state = state, record = string.sub(entry, record_at),
    id = id, token = token, mode = mode, label_at = label_at - record_at + 1,
    waits = state ~= 'holds' and state ~= 'lingers',
  }
end

-- The claim of a helper key that is one record.
local function decode_sole(helper, record)
  return decode(format('s %015.0f holds ', call('PEXPIRETIME', helper)) .. record)
end

-- The deadline or the token by which an entry is sorted. It is much cheaper than `decode`.
local function key_of(entry)
  return entry and tonumber(string.match(entry, '%d+'))
end

-- Adds or removes the entries of one claim.
local function index(helper, claim, is_added)
  local rest = ' ' .. claim.deadline .. ' ' .. claim.state .. ' ' .. claim.record
  local by_id, by_deadline = 'i' .. claim.id .. rest, 'd' .. claim.deadline .. rest
  local place = claim.waits and 'w' .. string.rep('0', 19 - #claim.token) .. claim.token .. rest
    or 'h' .. claim.deadline .. rest
  local released = claim.state == 'lingers' and 'r' .. rest
  if not is_added then
    call('ZREM', helper, by_id, by_deadline, place, released or place)
  elseif released then
    call('ZADD', helper, '0', by_id, '0', by_deadline, '0', place, '0', released)
  else
    call('ZADD', helper, '0', by_id, '0', by_deadline, '0', place)
  end
end

local function nth(helper, prefix, offset)
  return call('ZRANGE', helper, '[' .. prefix, '(' .. prefix .. '~', 'BYLEX', 'LIMIT', offset, '1')[1]
end

local function last(helper, prefix)
  return call('ZRANGE', helper, '(' .. prefix .. '~', '[' .. prefix, 'BYLEX', 'REV', 'LIMIT', '0', '1')[1]
end

-- The claim that expires first, or nothing if the lock has no helper key.
local function earliest_indexed(helper)
  local entry = redis.pcall('ZRANGE', helper, '[d', '(d~', 'BYLEX', 'LIMIT', '0', '1')[1]
  local kind = not entry and call('TYPE', helper).ok
  if kind ~= 'none' then
    -- If the read failed for another reason than the key's type, it now fails aloud.
    return decode(entry or kind == 'zset' and nth(helper, 'd', '0') or error(NEWER_LAYOUT, 0))
  end
end
