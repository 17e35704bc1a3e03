-- The tables of distlock, layout version 1, for MySQL 8 and MariaDB 10.11 or later.
-- Clients run this on first use. It is safe to run again.

-- One row for each claim that holds a lock or waits for it. Text is UTF-8, compared as bytes.
CREATE TABLE IF NOT EXISTS distlock_claims (
    namespace  VARBINARY(128) NOT NULL,  -- empty for none
    name       VARBINARY(512) NOT NULL,
    id         VARBINARY(64)  NOT NULL,
    token      BIGINT         NOT NULL,  -- also the rank in the queue
    mode       BIGINT         NOT NULL,  -- 0 exclusive, -1 shared, N one of N permits
    hold_count BIGINT         NOT NULL,  -- 0 once released, during a minimum hold
    label      VARBINARY(256) NOT NULL,
    queued_at  DATETIME(6)    NOT NULL,  -- UTC
    expires_at DATETIME(6)    NOT NULL,  -- UTC
    PRIMARY KEY (namespace, name, id),
    KEY by_token (namespace, name, token),
    KEY by_expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- At most 4,096 counters. A lock always draws its tokens from the same one.
CREATE TABLE IF NOT EXISTS distlock_tokens (
    counter    INT    NOT NULL PRIMARY KEY,
    last_token BIGINT NOT NULL
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS distlock_layout (
    version INT NOT NULL PRIMARY KEY
) ENGINE = InnoDB;

INSERT IGNORE INTO distlock_layout VALUES (1);
COMMIT;
