-- The helper key of a lock that has had several claims: a sorted set with equal scores, which is
-- ordered by text and serves as four indexes. Each entry is `<index><key> <deadline> <state> <record>`.

local BY_ID, BY_DEADLINE, WAITERS, HOLDERS, RELEASED = 'i', 'd', 'w', 'h', 'r'

-- A claim's state is one of these, or, while it waits, the listener that can wake it.
local HOLDS, LINGERS = 'holds', 'lingers'

local function waits(claim)
  return claim.state ~= HOLDS and claim.state ~= LINGERS
end

local function refuse_layout()
  error('LAYOUT this lock is stored in a layout newer than version 1; upgrade distlock', 0)
end

local function refuse_other_data()
  error('NOTALOCK the hash has fields of another program', 0)
end

local function new_claim(record, state, deadline)
  local id, token, mode, label_at = string.match(record, '^1 ([^ ]+) (%d+) (%-?%d+) ()')
  if not id then
    refuse_layout()
  end
  return {
    record = record, state = state, deadline = deadline,
    id = id, token = tonumber(token), mode = tonumber(mode), label_at = label_at,
  }
end

local function decode(entry)
  if entry then
    local deadline, state, record_at = string.match(entry, '^[^ ]+ (%d+) ([^ ]+) ()')
    return new_claim(record_at and string.sub(entry, record_at) or '', state, tonumber(deadline))
  end
end

-- The deadline or the token by which an entry is sorted. It is much cheaper than `decode`.
local function key_of(entry)
  return entry and tonumber(string.match(entry, '%d+'))
end

-- The entries of one claim, in the order BY_ID, BY_DEADLINE, WAITERS or HOLDERS, then RELEASED.
local function entries(claim)
  local deadline = format('%015.0f', claim.deadline)
  local rest = ' ' .. deadline .. ' ' .. claim.state .. ' ' .. claim.record
  local place = waits(claim) and format('%s%019.0f', WAITERS, claim.token) or HOLDERS .. deadline
  return BY_ID .. claim.id .. rest, BY_DEADLINE .. deadline .. rest, place .. rest,
    claim.state == LINGERS and RELEASED .. rest or nil
end

local function index(helper, claim)
  local by_id, by_deadline, place, released = entries(claim)
  call('ZADD', helper, '0', by_id, '0', by_deadline, '0', place)
  if released then
    call('ZADD', helper, '0', released)
  end
end

local function unindex(helper, claim)
  local by_id, by_deadline, place, released = entries(claim)
  call('ZREM', helper, by_id, by_deadline, place, released or place)
end

local function range(helper, prefix, count, offset)
  local from, to = '[' .. prefix, '(' .. prefix .. '~'
  return call('ZRANGE', helper, from, to, 'BYLEX', 'LIMIT', offset or '0', count)
end

local function first(helper, prefix)
  return range(helper, prefix, '1')[1]
end

local function last(helper, prefix)
  local from, to = '(' .. prefix .. '~', '[' .. prefix
  return call('ZRANGE', helper, from, to, 'BYLEX', 'REV', 'LIMIT', '0', '1')[1]
end

-- The entry that expires first, or nothing if the lock has no helper key.
local function earliest_indexed(helper)
  local kind = call('TYPE', helper).ok
  if kind ~= 'none' then
    local entry = kind == 'zset' and first(helper, BY_DEADLINE)
    return entry and string.find(entry, '^d%d+ %d+ [^ ]+ 1 ') and entry or refuse_layout()
  end
end
