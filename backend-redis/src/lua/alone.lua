local function is_only_field(lock, id)
  local fields = call('HGETALL', lock)
  return #fields == 2 and fields[1] == id
end

-- The short cuts for a lock that has one claim at most. Its helper key is then that claim's record.
-- The answers are those of the full verbs, which take over if there is none; they are given the
-- record, if the helper key is one.
local function serve_alone(lock, helper, verb, id, ...)
  -- An importing node refuses a command that names several keys unless it has them all.
  if (verb == 'acquire' or verb == 'try') and not IS_REDIRECTED and call('EXISTS', lock, helper) == 0 then
    local terms, lease = ...
    local token = next_token(0)
    call('SET', helper, VERSION .. id .. ' ' .. digits(token) .. ' ' .. terms, 'PX', lease)
    call('HSET', lock, id, '1')
    call('PEXPIRE', lock, lease)
    return token
  end

  -- Unlike GET, MGET does not fail on a key of another type.
  local sole = call('MGET', helper)[1]
  if sole and verb == 'release' then
    local keep_for = ...
    local is_its_record = string.find(sole, VERSION .. id .. ' ', 1, true) == 1
    if keep_for == '0' and is_its_record and is_only_field(lock, id) then
      call('DEL', lock, helper)
      wake_redisson(lock)
      return 1
    end
  elseif sole and verb == 'renew' then
    local token, lease, hold_count = ...
    local is_its_record = string.find(sole, VERSION .. id .. ' ' .. token .. ' ', 1, true) == 1
    if is_its_record and is_only_field(lock, id) then
      -- A server that is out of memory refuses HSET only as a script's first write.
      call('PEXPIRE', helper, lease, 'GT')
      call('PEXPIRE', lock, lease, 'GT')
      call('HSET', lock, id, hold_count)
      return 1
    end
  end
  return nil, sole
end
