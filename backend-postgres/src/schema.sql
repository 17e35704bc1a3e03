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

-- The next three functions serve distlock_write, and need its settings. A client that has a session
-- to itself sets them once, and calls distlock_acquire or distlock_release for a lone request.
--
-- Claims are added and deleted only under the row lock of their counter. Leases are microseconds.
-- Where a row is found by its id, the name is compared with IS NOT DISTINCT FROM, which no index can
-- serve, so that the planner takes the primary key. Whatever a crash must not undo turns
-- synchronous_commit on.

-- Walks a queue up to its first waiter, deletes what has expired, and tells who got in.
CREATE OR REPLACE FUNCTION distlock_admit(
    in_namespace bytea, in_name bytea, caller_id text, moment timestamptz, has_removed boolean,
    OUT holders     bigint,   -- how many hold
    OUT held_as     bigint,   -- their mode
    OUT last_holder bigint,   -- the highest of their tokens
    OUT has_waiter  boolean,
    OUT is_fenced   boolean,  -- true if an expired claim could not be deleted
    OUT handed_over text      -- ',ID TOKEN' for each waiter of the caller's process that now holds
) LANGUAGE plpgsql AS $$
DECLARE
    claim record;
BEGIN
    holders := 0; handed_over := '';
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
                has_removed := true;
                PERFORM set_config('synchronous_commit', 'on', true);
                CONTINUE;
            END IF;
            is_fenced := true;
        END IF;
        has_waiter := holders > 0
            AND NOT (claim.mode = held_as AND (held_as = -1 OR holders < held_as));
        EXIT WHEN has_waiter;
        holders := holders + 1; held_as := claim.mode; last_holder := claim.token;
        IF claim.waiting AND has_removed THEN
            PERFORM set_config('synchronous_commit', 'on', true),
                pg_notify('distlock_' || left(claim.id, 36), claim.id || ' ' || claim.token);
            -- The limit keeps the reply within a socket's buffer.
            IF left(claim.id, 36) = left(caller_id, 36) AND octet_length(handed_over) < 16000 THEN
                handed_over := handed_over || ',' || claim.id || ' ' || claim.token;
            END IF;
        END IF;
    END LOOP;
END
$$;

-- Returns 'busy', or 'granted', 'queued' or 'fenced' with a token. Then what was handed over.
CREATE OR REPLACE FUNCTION distlock_acquire(
    in_namespace bytea, in_name bytea, in_id text, in_counter integer, granted_lease bigint,
    waiting_lease bigint, queues boolean, in_mode bigint, in_label bytea
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    new_token bigint;
    moment    timestamptz;
    expiry    timestamptz;
    queue     record;
    own       record;
    holds     boolean;
    ignored   text;  -- An assignment costs less than PERFORM.
BEGIN
    LOOP
        -- Following the clock keeps tokens rising even if the tables are lost.
        UPDATE distlock_tokens SET last_token =
            greatest(last_token + 1, (date_part('epoch', clock_timestamp()) * 1e6)::bigint)
        WHERE counter = in_counter RETURNING last_token INTO new_token;
        EXIT WHEN FOUND;
        INSERT INTO distlock_tokens VALUES (in_counter, 0) ON CONFLICT DO NOTHING;
    END LOOP;
    moment := clock_timestamp();

    INSERT INTO distlock_claims
    SELECT in_namespace, in_name, in_id, new_token, in_counter, in_mode, 1, false, in_label,
        moment, moment + granted_lease * interval '1 microsecond'
    WHERE NOT EXISTS (SELECT FROM distlock_claims WHERE namespace = in_namespace AND name = in_name);
    IF FOUND THEN
        ignored := set_config('synchronous_commit', 'on', true);
        RETURN 'granted ' || new_token::text;
    END IF;

    queue := distlock_admit(in_namespace, in_name, in_id, moment, false);
    SELECT token, hold_count, expires_at INTO own FROM distlock_claims
    WHERE id = in_id AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name);
    IF own.expires_at <= moment THEN
        DELETE FROM distlock_claims WHERE ctid = (
            SELECT ctid FROM distlock_claims
            WHERE id = in_id AND token = own.token AND expires_at <= moment
            FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            RETURN 'busy' || queue.handed_over;
        END IF;
        ignored := set_config('synchronous_commit', 'on', true);
        own.token := NULL;
    ELSIF own.hold_count = 0 THEN
        RETURN 'busy' || queue.handed_over;
    END IF;

    -- A known claim holds if the walk counted it, and a new one if there is room for it.
    holds := coalesce(own.token <= queue.last_holder, queue.holders = 0 OR NOT queue.has_waiter
        AND in_mode = queue.held_as AND (in_mode = -1 OR queue.holders < in_mode));
    expiry := moment
        + CASE WHEN holds THEN granted_lease ELSE waiting_lease END * interval '1 microsecond';
    IF own.token IS NOT NULL THEN
        -- Always a write, so that the answer waits for the disk and for synchronous standbys.
        UPDATE distlock_claims SET expires_at = greatest(expires_at, expiry), waiting = NOT holds
        WHERE id = in_id AND token = own.token;
    ELSIF holds OR queues THEN
        INSERT INTO distlock_claims VALUES (in_namespace, in_name, in_id, new_token, in_counter,
            in_mode, 1, NOT holds, in_label, moment, expiry);
    ELSE
        RETURN 'busy' || queue.handed_over;
    END IF;
    ignored := set_config('synchronous_commit', 'on', true);
    RETURN CASE WHEN holds THEN 'granted ' WHEN queue.is_fenced THEN 'fenced ' ELSE 'queued ' END
        || coalesce(own.token, new_token)::text || queue.handed_over;
END
$$;

-- Returns 'done' or 'gone', and then what was handed over. `in_counter` is null in a batch, which has
-- locked its counters. `keep_for` is what is left of the minimum hold. Unless it is `durable`, a release that
-- lets nobody in can be lost in a crash: its claim comes back, and expires.
CREATE OR REPLACE FUNCTION distlock_release(
    in_namespace bytea, in_name bytea, in_id text, in_counter integer, keep_for bigint,
    durable boolean
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    moment    timestamptz;
    was_alone boolean;  -- null unless the row was deleted
    outcome   text;
    ignored   text;
BEGIN
    IF in_counter IS NOT NULL THEN
        PERFORM FROM distlock_tokens WHERE counter = in_counter FOR NO KEY UPDATE;
        ignored := set_config('synchronous_commit', 'off', true);
    END IF;
    IF durable THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    moment := clock_timestamp();

    IF keep_for = 0 THEN
        DELETE FROM distlock_claims WHERE ctid = (
            SELECT ctid FROM distlock_claims
            WHERE id = in_id AND expires_at > moment
                AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name)
            LIMIT 1 FOR UPDATE SKIP LOCKED)
        RETURNING NOT EXISTS (
            SELECT FROM distlock_claims
            WHERE namespace = in_namespace AND name = in_name AND id <> in_id) INTO was_alone;
        IF was_alone THEN
            RETURN 'done';
        END IF;
    END IF;
    IF was_alone IS NULL THEN
        -- A fence blocks a delete, but not this. The row goes once the fence has.
        UPDATE distlock_claims
        SET hold_count = 0, waiting = false, expires_at = CASE
            WHEN hold_count > 0 OR keep_for = 0 THEN moment + keep_for * interval '1 microsecond'
            ELSE expires_at END
        WHERE id = in_id AND expires_at > moment
            AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, in_name);
    END IF;
    outcome := CASE WHEN FOUND THEN 'done' ELSE 'gone' END;
    RETURN outcome
        || (distlock_admit(in_namespace, in_name, in_id, moment, was_alone IS NOT NULL)).handed_over;
END
$$;

-- Applies a batch of requests, sorted by name, and returns their answers with ';' between them. A
-- request is an action and the arguments of its function, from the name on. `counters` are those of
-- every request that is not a renewal, in ascending order.
--
-- Plans are kept for the session, and the tables can grow a thousandfold meanwhile. So the settings
-- force index scans, and no statement has a join that could be turned into a scan of a whole index.
CREATE OR REPLACE FUNCTION distlock_write(in_namespace bytea, counters integer[], requests text[])
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    total    integer := array_length(requests, 1);
    answers  text[] := array_fill(NULL::text, ARRAY[total]);
    names    bytea[];
    moment   timestamptz;
    granted  integer[];  -- positions in `requests`
    tokens   bigint[];
    released integer[];
    answer   text;
    ignored  text;
    reply_bytes integer := 0;
BEGIN
    ignored := set_config('synchronous_commit', 'off', true);
    -- Locks the counters first, so that no claim stays locked while one is waited for. Each is
    -- raised by the size of the batch, so that it has a token for any request.
    INSERT INTO distlock_tokens AS stored
    SELECT unnest(counters), (date_part('epoch', clock_timestamp()) * 1e6)::bigint
    ON CONFLICT (counter)
    DO UPDATE SET last_token = greatest(stored.last_token + total, excluded.last_token);

    -- Starting a statement costs more than writing a row. So from three names on, one statement
    -- answers the first request for each, if that takes a free lock or releases one that nobody else
    -- claims.
    IF cardinality(counters) > 2 THEN
        -- That statement takes rows out of order, which could deadlock with a batch of renewals.
        PERFORM (SELECT true FROM distlock_claims WHERE id = requests[n][3] LIMIT 1 FOR NO KEY UPDATE)
        FROM generate_series(1, total) n WHERE requests[n][1] = 'release';
        moment := clock_timestamp();
        names := ARRAY(SELECT decode(requests[n][2], 'hex') FROM generate_series(1, total) n);
        WITH firsts AS (
            SELECT n FROM generate_series(1, total) n WHERE names[n] IS DISTINCT FROM names[n - 1]
        ), added AS (
            INSERT INTO distlock_claims
            SELECT in_namespace, names[n], requests[n][3],
                (SELECT last_token - total + n FROM distlock_tokens
                 WHERE counter = requests[n][4]::integer),
                requests[n][4]::integer, requests[n][8]::bigint, 1, false,
                decode(requests[n][9], 'hex'),
                moment, moment + requests[n][5]::bigint * interval '1 microsecond'
            FROM firsts WHERE requests[n][1] = 'acquire' AND (
                SELECT true FROM distlock_claims
                WHERE namespace = in_namespace AND name = names[n] LIMIT 1) IS NULL
            RETURNING name, token
        ), removed AS (
            DELETE FROM distlock_claims WHERE ctid = ANY (ARRAY(
                SELECT (
                    SELECT ctid FROM distlock_claims
                    WHERE id = requests[n][3] AND expires_at > moment
                        AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, names[n])
                    LIMIT 1 FOR UPDATE SKIP LOCKED)
                FROM firsts
                WHERE (requests[n][1], requests[n][5], requests[n][6]) = ('release', '0', 'false')
                    AND (SELECT true FROM distlock_claims WHERE namespace = in_namespace
                         AND name = names[n] AND id <> requests[n][3] LIMIT 1) IS NULL))
            RETURNING name
        )
        SELECT ARRAY(SELECT array_position(names, name) FROM added), ARRAY(SELECT token FROM added),
            ARRAY(SELECT array_position(names, name) FROM removed)
        INTO granted, tokens, released;
        FOR n IN 1..cardinality(granted) LOOP
            answers[granted[n]] := 'granted ' || tokens[n]::text;
        END LOOP;
        FOR n IN 1..cardinality(released) LOOP
            answers[released[n]] := 'done';
        END LOOP;
        IF cardinality(granted) > 0 THEN
            ignored := set_config('synchronous_commit', 'on', true);
        END IF;
    END IF;

    FOR n IN 1..total LOOP
        CONTINUE WHEN answers[n] IS NOT NULL;
        IF requests[n][1] = 'acquire' THEN
            answer := distlock_acquire(in_namespace, decode(requests[n][2], 'hex'), requests[n][3],
                requests[n][4]::integer, requests[n][5]::bigint, requests[n][6]::bigint,
                requests[n][7]::boolean, requests[n][8]::bigint, decode(requests[n][9], 'hex'));
        ELSIF requests[n][1] = 'release' THEN
            answer := distlock_release(in_namespace, decode(requests[n][2], 'hex'), requests[n][3],
                NULL, requests[n][5]::bigint, requests[n][6]::boolean);
        ELSE  -- A renewal. 4: token, 5: lease, 6: hold count
            ignored := set_config('synchronous_commit', 'on', true);
            UPDATE distlock_claims
            SET hold_count = requests[n][6]::bigint, waiting = false, expires_at = greatest(
                expires_at, clock_timestamp() + requests[n][5]::bigint * interval '1 microsecond')
            WHERE id = requests[n][3] AND token = requests[n][4]::bigint
                AND (namespace, name) IS NOT DISTINCT FROM (in_namespace, decode(requests[n][2], 'hex'))
                AND hold_count > 0 AND expires_at > clock_timestamp();
            answer := CASE WHEN FOUND THEN 'done' ELSE 'gone' END;
        END IF;
        -- A long reply leaves out what was handed over, so that it fits a socket's buffer.
        reply_bytes := reply_bytes + octet_length(answer);
        answers[n] := CASE WHEN reply_bytes < 20000 THEN answer ELSE split_part(answer, ',', 1) END;
    END LOOP;
    RETURN array_to_string(answers, ';');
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
