CREATE TABLE responses (
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    expires INTEGER NOT NULL,
    body TEXT NOT NULL,
    items TEXT NOT NULL,
    PRIMARY KEY (owner, id)
) STRICT;

CREATE INDEX responses_by_expiry ON responses (expires);
