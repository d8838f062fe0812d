-- A database as version 1 wrote it. Every later version must open it, so it is never edited.
PRAGMA application_id = 2004043853;
PRAGMA user_version = 1;

CREATE TABLE namespaces (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    embedder TEXT NOT NULL,
    embedder_name TEXT NOT NULL,
    width INTEGER NOT NULL,
    epoch TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    stored INTEGER NOT NULL DEFAULT 0,
    live INTEGER NOT NULL DEFAULT 0,
    UNIQUE (owner, name)
) STRICT;
CREATE TABLE episodes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace INTEGER NOT NULL REFERENCES namespaces (id),
    key BLOB NOT NULL,
    time INTEGER NOT NULL,
    is_summary INTEGER NOT NULL,
    importance REAL NOT NULL,
    recalls INTEGER NOT NULL,
    superseded_by INTEGER,
    goal TEXT NOT NULL,
    decision TEXT NOT NULL,
    outcome TEXT NOT NULL,
    tags TEXT NOT NULL,
    vector BLOB NOT NULL
) STRICT;
CREATE INDEX episodes_by_namespace ON episodes (namespace);
CREATE TABLE snapshots (
    episode INTEGER PRIMARY KEY REFERENCES episodes (id) ON DELETE CASCADE,
    slots BLOB NOT NULL
) STRICT;
CREATE TABLE keys (
    namespace INTEGER NOT NULL REFERENCES namespaces (id) ON DELETE CASCADE,
    key BLOB NOT NULL,
    episode INTEGER,
    PRIMARY KEY (namespace, key)
) STRICT, WITHOUT ROWID;
CREATE VIRTUAL TABLE terms USING fts5 (
    words,
    tokenize = "ascii tokenchars '_-./:@'",
    detail = none,
    columnsize = 0
);
CREATE TABLE erasures (id INTEGER PRIMARY KEY AUTOINCREMENT) STRICT;
CREATE TRIGGER episode_added AFTER INSERT ON episodes BEGIN
    UPDATE namespaces SET stored = stored + 1, live = live + (new.superseded_by IS NULL)
        WHERE id = new.namespace;
    INSERT OR REPLACE INTO keys VALUES (new.namespace, new.key, new.id);
END;
CREATE TRIGGER episode_superseded AFTER UPDATE OF superseded_by ON episodes
WHEN old.superseded_by IS NULL AND new.superseded_by IS NOT NULL BEGIN
    UPDATE namespaces SET live = live - 1 WHERE id = old.namespace;
    DELETE FROM terms WHERE rowid = old.id;
END;
CREATE TRIGGER episode_removed AFTER DELETE ON episodes BEGIN
    UPDATE namespaces SET stored = stored - 1, live = live - (old.superseded_by IS NULL)
        WHERE id = old.namespace;
    DELETE FROM terms WHERE rowid = old.id;
END;

INSERT INTO namespaces (owner, name, embedder, embedder_name, width)
    VALUES ('', 'notes', 'cat-or-not', 'cat-or-not', 2);
INSERT INTO episodes VALUES
    (1, 1, x'5f1f5b5fae8d7ca6e6911ec99f6bbf5f', 1700000000, 0, 0.5, 0, 2,
        '', '', 'cat sleeps outside', '["user"]', x'0000803f00000000'),
    (2, 1, x'301368909de6937c5e3a59efcd5223b4', 1700000000, 0, 0.5, 3, NULL,
        '', '', 'cat sleeps upstairs', '["user"]', x'0000803f00000000'),
    (3, 1, x'962cdbf3c6e52fb5a2d3278b3244d9d1', 1700000000, 0, 0.5, 0, NULL,
        '', '', 'locker 4821', '["user"]', x'000000000000803f');
INSERT INTO snapshots VALUES (2, x'0000803f');
INSERT INTO terms (rowid, words) VALUES (2, '1:cat 1:sleeps 1:upstairs'), (3, '1:4821 1:locker');
