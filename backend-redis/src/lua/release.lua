-- Answers 1 if the claim was live until now, and 0 otherwise.
function verbs.release(lock, helper, sole, _, id, keep_for)
  local queue = open(lock, helper, sole)
  local is_holder = queue.holder and queue.holder.id == id
  local claim = is_holder and queue.holder or decode(nth(helper, 'i' .. id .. ' ', '0'))
  local was_live
  if not claim then
    -- A holder with no record is Redisson's, and is being evicted.
    was_live = call('HDEL', lock, id) == 1
    if was_live then
      queue.holders, queue.moved = queue.holders - 1, true
    end
  elseif keep_for ~= '0' and claim.state == 'lingers' then
    was_live = true
  else
    was_live = remove(queue, claim)
    if was_live and keep_for ~= '0' and claim.state == 'holds' and not queue.has_other_data then
      claim.state, claim.deadline = 'lingers', format('%015.0f', now + keep_for)
      add(queue, claim)
    end
  end
  admit(queue)
  close(queue)
  if queue.has_other_data and claim and claim.state == 'holds' then
    -- A short hold has no renewal at which to hear of it.
    error(OTHER_DATA, 0)
  end
  return was_live and 1 or 0
end
