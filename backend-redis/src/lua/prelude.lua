-- What every request of a batch shares. The files of this folder are joined into one script.

local call, format = redis.call, string.format

-- A request that follows an ASK declares only the counter, so its own keys lead ARGV.
local IS_REDIRECTED = #KEYS == 1
if IS_REDIRECTED then
  KEYS[2] = table.remove(ARGV, 1)
  KEYS[3] = table.remove(ARGV, 1)
end

local COUNTER = KEYS[1]
local CHANNEL_PREFIX, LISTENER, REDISSON_PUBLISH = ARGV[1], ARGV[2], ARGV[3]

-- A claim's record is `<version> <id> <token> <terms>`, and its terms are `<mode> <label>`.
local VERSION = '1 '

-- `%d` would overflow on a 32-bit server, and Lua's own conversion uses exponents.
local function digits(number)
  return format('%.0f', number)
end

local clock
local function now_micros()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  return clock
end

-- Tokens follow the clock, so they rise after the counter has expired or the data is lost.
local last_token
local function next_token(above)
  if not last_token then
    -- A script is not rolled back, so without this right a new claim would never expire.
    if not redis.acl_check_cmd('PEXPIRE', COUNTER, '1') then
      error('NOPERM this user may not run PEXPIRE', 0)
    end
    last_token = math.max(tonumber(call('GET', COUNTER)) or 0, now_micros())
  end
  last_token = math.max(last_token, above) + 1
  return last_token
end

local function save_last_token()
  if last_token then
    call('SET', COUNTER, digits(last_token), 'PXAT', digits(last_token / 1000 + 1000))
  end
end

-- Redisson's waiters leave no trace, so they must always be told. A failure only makes them wait
-- for the lock's TTL, and must not fail the release.
local function wake_redisson(lock)
  if REDISSON_PUBLISH ~= '' then
    local name = string.find(lock, '{', 1, true) and lock or '{' .. lock .. '}'
    redis.pcall(REDISSON_PUBLISH, 'redisson_lock__channel:' .. name, '0')
  end
end
