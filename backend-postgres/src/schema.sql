-- The tables and functions of distlock, layout version 1, for PostgreSQL 13 or later. They go into
-- the first schema of the search path. Clients run this on first use. It is safe to run again.

-- One row for each claim that holds a lock or waits for it. Text is UTF-8, compared as bytes.
-- No index has a column that a renewal changes, so renewals write no index entries.
CREATE TABLE IF NOT EXISTS distlock_claims (
    namespace  bytea            NOT NULL,  -- empty for none
    name       bytea            NOT NULL,
    id         text COLLATE "C" NOT NULL,
    token      bigint           NOT NULL,  -- also the rank in the queue
    counter    integer          NOT NULL,  -- the one that gave the token
    mode       bigint           NOT NULL,  -- 0 exclusive, -1 shared, N one of N permits
    hold_count bigint           NOT NULL,  -- 0 once released
    waiting    boolean          NOT NULL,  -- whether its last request was told to wait
    label      bytea            NOT NULL,
    queued_at  timestamptz      NOT NULL,
    expires_at timestamptz      NOT NULL,
    PRIMARY KEY (id, token),
    UNIQUE (namespace, name, token)
) WITH (fillfactor = 70);

-- At most 4,096 counters. A lock always draws its tokens from the same one.
CREATE TABLE IF NOT EXISTS distlock_tokens (
    counter    integer PRIMARY KEY,
    last_token bigint  NOT NULL
) WITH (fillfactor = 50);

-- One row for each namespace that has finished a move to or from this database.
CREATE TABLE IF NOT EXISTS distlock_markers (
    namespace bytea PRIMARY KEY,
    marker    text  NOT NULL
);

CREATE TABLE IF NOT EXISTS distlock_layout (
    version integer PRIMARY KEY
);

-- Applies a batch of requests, and returns an outcome for each. Between those it returns the
-- caller's own waiters that now hold, as 'handed over'.
--
-- `counters` are those of every request that is not a renewal, in ascending order. `durable` asks
-- for the commit to be on disk even if it only releases.
--
-- Plans are kept for the session, and the tables can grow a thousandfold meanwhile. So the settings
-- force index scans. Where a row is found by its id, the name is compared with IS NOT DISTINCT FROM,
-- which no index can serve, so that the planner takes the primary key.
CREATE OR REPLACE FUNCTION distlock_write(
    in_namespace bytea, counters integer[], requests text[], durable boolean
) RETURNS TABLE (outcome text, claim_id text, claim_token bigint)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    request     text[];
    action      text;
    in_name     bytea;
    in_id       text COLLATE "C";
    in_mode     bigint;
    lease       interval;
    moment      timestamptz;
    claim       record;
    own         record;
    holders     bigint;   -- how many hold
    held_as     bigint;   -- their mode
    last_holder bigint;   -- the highest of their tokens
    has_waiter  boolean;
    has_removed boolean;
    is_fenced   boolean;  -- whether an expired claim could not be deleted
    holds       boolean;
    spare_rows  integer := 256;  -- for 'handed over', so that the reply fits a socket's buffer
BEGIN
    -- Locks the counters, and changes none. Claims are added and deleted only under these locks.
    INSERT INTO distlock_tokens SELECT unnest(counters), 0
    ON CONFLICT (counter) DO UPDATE SET last_token = 0 WHERE false;

    FOREACH request SLICE 1 IN ARRAY requests LOOP
        action := request[1];
        in_name := decode(request[2], 'hex');
        in_id := request[3];
        lease := request[4]::bigint * interval '1 microsecond';
        moment := clock_timestamp();
        has_removed := false;

        IF action = 'renew' THEN  -- 5: token, 6: hold count
            UPDATE distlock_claims
            SET expires_at = greatest(expires_at, moment + lease),
                hold_count = request[6]::bigint, waiting = false
            WHERE id = in_id AND token = request[5]::bigint
                AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name)
                AND hold_count > 0 AND expires_at > clock_timestamp();
            outcome := CASE WHEN FOUND THEN 'done' ELSE 'gone' END;
            durable := true;
            RETURN NEXT;
            CONTINUE;
        END IF;

        IF action = 'release' THEN  -- the lease is what is left of the minimum hold
            IF lease = interval '0' THEN
                DELETE FROM distlock_claims WHERE ctid = (
                    SELECT ctid FROM distlock_claims
                    WHERE id = in_id AND expires_at > moment
                        AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name)
                    LIMIT 1 FOR UPDATE SKIP LOCKED);
                has_removed := FOUND;
            END IF;
            IF NOT has_removed THEN
                -- A fence blocks a delete, but not this. The row goes once the fence has.
                UPDATE distlock_claims
                SET hold_count = 0, waiting = false, expires_at = CASE
                    WHEN hold_count > 0 OR lease = interval '0' THEN moment + lease
                    ELSE expires_at END
                WHERE id = in_id AND expires_at > moment
                    AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name);
            END IF;
            outcome := CASE WHEN FOUND THEN 'done' ELSE 'gone' END;
            RETURN NEXT;
        END IF;

        -- Walks the queue up to its first waiter, deletes what has expired, and tells who got in.
        holders := 0; last_holder := 0; has_waiter := false; is_fenced := false;
        FOR claim IN
            SELECT id, token, mode, waiting, expires_at FROM distlock_claims
            WHERE namespace = in_namespace AND name = in_name ORDER BY token
        LOOP
            IF claim.expires_at <= moment THEN
                DELETE FROM distlock_claims WHERE ctid = (
                    SELECT ctid FROM distlock_claims
                    WHERE id = claim.id AND token = claim.token AND expires_at <= moment
                    FOR UPDATE SKIP LOCKED);
                IF FOUND THEN
                    has_removed := true; durable := true;
                    CONTINUE;
                END IF;
                is_fenced := true;
            END IF;
            has_waiter := holders > 0
                AND NOT (claim.mode = held_as AND (held_as = -1 OR holders < held_as));
            EXIT WHEN has_waiter;
            holders := holders + 1; held_as := claim.mode; last_holder := claim.token;
            IF claim.waiting AND has_removed THEN
                durable := true;
                PERFORM pg_notify(
                    'distlock_' || left(claim.id, 36), claim.id || ' ' || claim.token);
                IF left(claim.id, 36) = left(in_id, 36) AND spare_rows > 0 THEN
                    spare_rows := spare_rows - 1;
                    outcome := 'handed over'; claim_id := claim.id; claim_token := claim.token;
                    RETURN NEXT;
                    claim_id := NULL; claim_token := NULL;
                END IF;
            END IF;
        END LOOP;
        CONTINUE WHEN action = 'release';

        -- An acquire. 5: lease while waiting, 6: whether it queues, 7: mode, 8: counter, 9: label
        in_mode := request[7];
        outcome := NULL;
        IF holders > 0 THEN
            SELECT token, hold_count, expires_at INTO own FROM distlock_claims
            WHERE id = in_id AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name);
            IF FOUND AND own.expires_at <= moment THEN
                DELETE FROM distlock_claims WHERE ctid = (
                    SELECT ctid FROM distlock_claims
                    WHERE id = in_id AND token = own.token AND expires_at <= moment
                    FOR UPDATE SKIP LOCKED);
                outcome := CASE WHEN NOT FOUND THEN 'busy' END;
                durable := true;
            ELSIF FOUND THEN
                outcome := CASE WHEN own.hold_count = 0 THEN 'busy' END;
                claim_token := own.token;
            END IF;
        END IF;
        -- A known claim holds if the walk counted it, and a new one if there is room for it.
        holds := coalesce(claim_token <= last_holder, holders = 0
            OR NOT has_waiter AND in_mode = held_as AND (held_as = -1 OR holders < held_as));
        IF NOT holds THEN
            lease := request[5]::bigint * interval '1 microsecond';
        END IF;

        IF outcome IS NOT NULL OR claim_token IS NULL AND NOT holds AND NOT request[6]::boolean THEN
            outcome := 'busy';
        ELSIF claim_token IS NULL THEN
            -- Following the clock keeps tokens rising even if the tables are lost.
            UPDATE distlock_tokens
            SET last_token = greatest(last_token + 1, (date_part('epoch', moment) * 1e6)::bigint)
            WHERE counter = request[8]::integer RETURNING last_token INTO STRICT claim_token;
            INSERT INTO distlock_claims VALUES (
                in_namespace, in_name, in_id, claim_token, request[8]::integer, in_mode,
                1, NOT holds, decode(request[9], 'hex'), moment, moment + lease);
        ELSE
            -- Always a write, so that the answer waits for the disk and for synchronous standbys.
            UPDATE distlock_claims
            SET expires_at = greatest(expires_at, moment + lease), waiting = NOT holds
            WHERE id = in_id AND token = claim_token;
        END IF;
        outcome := coalesce(outcome,
            CASE WHEN holds THEN 'granted' WHEN is_fenced THEN 'fenced' ELSE 'queued' END);
        durable := durable OR outcome <> 'busy';
        RETURN NEXT;
        claim_token := NULL;
    END LOOP;

    -- A release that lets nobody in can be lost in a crash: its claim comes back, and expires.
    PERFORM set_config('synchronous_commit', CASE WHEN durable THEN 'on' ELSE 'off' END, true);
END
$$;

-- The first `most` claims of each lock, or all if that is null. Times are microseconds from now.
CREATE OR REPLACE FUNCTION distlock_read(in_namespace bytea, names bytea[], most integer)
RETURNS TABLE (
    lock_number bigint, id text, token bigint, mode bigint, hold_count bigint, label text,
    queued_in float8, expires_in float8
)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    moment float8 := date_part('epoch', clock_timestamp());
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction;
    END IF;
    RETURN QUERY
    SELECT wanted.number, c.id, c.token, c.mode, c.hold_count, encode(c.label, 'hex'),
        (date_part('epoch', c.queued_at) - moment) * 1e6,
        (date_part('epoch', c.expires_at) - moment) * 1e6
    FROM unnest(names) WITH ORDINALITY AS wanted (name, number), LATERAL (
        SELECT * FROM distlock_claims stored
        WHERE stored.namespace = in_namespace AND stored.name = wanted.name
        ORDER BY stored.token LIMIT most) AS c;
END
$$;

INSERT INTO distlock_layout VALUES (1) ON CONFLICT DO NOTHING;
