CREATE TABLE IF NOT EXISTS distlock_meta (
    id         INTEGER PRIMARY KEY CHECK (id = 1),
    version    INTEGER NOT NULL,
    last_token INTEGER NOT NULL
) STRICT;

CREATE TABLE IF NOT EXISTS distlock_claims (
    token      INTEGER PRIMARY KEY,  -- also the rank in the queue
    namespace  TEXT NOT NULL,        -- empty for none
    name       TEXT NOT NULL,
    id         TEXT NOT NULL,
    mode       INTEGER NOT NULL,     -- 0 exclusive, -1 shared, N one of N permits
    label      TEXT NOT NULL,
    hold_count INTEGER NOT NULL,     -- 0 once released, during a minimum hold
    queued_at  INTEGER NOT NULL,     -- microseconds since 1970
    expires_at INTEGER NOT NULL
) STRICT;

CREATE INDEX IF NOT EXISTS distlock_claims_by_name ON distlock_claims (namespace, name);
CREATE INDEX IF NOT EXISTS distlock_claims_by_expiry ON distlock_claims (expires_at);

INSERT OR IGNORE INTO distlock_meta VALUES (1, 1, 0);
