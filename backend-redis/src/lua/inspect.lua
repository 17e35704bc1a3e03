-- Writes nothing. Answers, in no order, with a row for each live claim:
-- {id, mode, hold count, milliseconds left, token, age in milliseconds, label}.
-- Of a holder that is not ours, only the first four are known.
function verbs.inspect(lock, helper, sole)
  local claims = {}
  if sole then
    claims[1] = decode_sole(helper, sole)
  elseif earliest_indexed(helper) then
    for i, entry in ipairs(call('ZRANGE', helper, '[i', '(i~', 'BYLEX')) do
      claims[i] = decode(entry)
    end
  elseif call('PEXPIRETIME', lock) == -1 then
    error(OTHER_DATA, 0)
  end

  local hold_counts, fields = {}, call('HGETALL', lock)
  for i = 1, #fields, 2 do
    hold_counts[fields[i]] = tonumber(fields[i + 1]) or 1
  end

  local rows = {}
  for _, claim in ipairs(claims) do
    local hold_count = claim.waits and 1 or hold_counts[claim.id]
    hold_counts[claim.id] = nil
    local token, time_left = tonumber(claim.token), claim.deadline - now
    if hold_count and time_left >= 0 then
      local age, label = (now_micros() - token) / 1000, string.sub(claim.record, claim.label_at)
      rows[#rows + 1] = { claim.id, tonumber(claim.mode), hold_count, time_left, token, age, label }
    end
  end
  for id, hold_count in pairs(hold_counts) do
    rows[#rows + 1] = { id, tonumber(EXCLUSIVE), hold_count, call('PEXPIRETIME', lock) - now, false, false, false }
  end
  return rows
end
