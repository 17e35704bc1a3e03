-- Answers 1 if the claim was live until now, and 0 otherwise.
local function release(lock, helper, id, keep_for)
  local sole = sole_record(helper)
  if keep_for == '0' and starts_with(sole, VERSION .. id .. ' ') then
    local removed = call('HDEL', lock, id)
    call('DEL', helper)
    wake_redisson(lock)
    return removed
  end

  local queue = open(lock, helper, sole)
  local claim = first(helper, BY_ID .. id .. ' ')
  local was_live
  if not claim then
    -- A holder with no record is Redisson's, and is being evicted.
    was_live = call('HDEL', lock, id) == 1
    if was_live then
      queue.holders, queue.moved = queue.holders - 1, true
    end
  elseif keep_for ~= '0' and claim.state == LINGERS then
    was_live = true
  else
    was_live = remove(queue, claim)
    if was_live and keep_for ~= '0' and claim.state == HOLDS then
      claim.state, claim.deadline = LINGERS, now() + keep_for
      add(queue, claim)
    end
  end
  admit(queue)
  close(queue)
  return was_live and 1 or 0
end
