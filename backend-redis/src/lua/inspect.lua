-- Writes nothing. Answers, in no order, with a row for each live claim:
-- {id, mode, hold count, milliseconds left, token, age in milliseconds, label}.
-- Of a holder that is not ours, only the first four are known.
function verbs.inspect(lock, helper, sole)
  local claims = {}
  if sole then
    claims[1] = new_claim(sole, HOLDS, call('PEXPIRETIME', helper))
  elseif earliest_indexed(helper) then
    for i, entry in ipairs(range(helper, BY_ID, '-1')) do
      claims[i] = decode(entry)
    end
  elseif never_expires(lock) then
    refuse_other_data()
  end

  local hold_counts, fields = {}, call('HGETALL', lock)
  for i = 1, #fields, 2 do
    hold_counts[fields[i]] = tonumber(fields[i + 1]) or 1
  end

  local rows = {}
  for _, claim in ipairs(claims) do
    local hold_count = waits(claim) and 1 or hold_counts[claim.id]
    hold_counts[claim.id] = nil
    if hold_count and claim.deadline >= now then
      local age, label = (now_micros() - claim.token) / 1000, string.sub(claim.record, claim.label_at)
      rows[#rows + 1] = { claim.id, claim.mode, hold_count, claim.deadline - now, claim.token, age, label }
    end
  end
  for id, hold_count in pairs(hold_counts) do
    rows[#rows + 1] = { id, EXCLUSIVE, hold_count, call('PEXPIRETIME', lock) - now, false, false, false }
  end
  return rows
end
