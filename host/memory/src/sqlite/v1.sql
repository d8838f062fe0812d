CREATE TABLE namespaces (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    -- What made its vectors: the embedder's identity, the setting that named it, and their width.
    embedder TEXT NOT NULL,
    embedder_name TEXT NOT NULL,
    width INTEGER NOT NULL,
    -- Names the index file. It changes when episodes are forgotten.
    epoch TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    -- Kept by the triggers: all episodes, and those that are not superseded.
    stored INTEGER NOT NULL DEFAULT 0,
    live INTEGER NOT NULL DEFAULT 0,
    UNIQUE (owner, name)
) STRICT;

-- AUTOINCREMENT, because an index catches up by reading the ids above its last.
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
    -- A JSON list of strings.
    tags TEXT NOT NULL,
    -- Little-endian F32, of length 1.
    vector BLOB NOT NULL
) STRICT;

CREATE INDEX episodes_by_namespace ON episodes (namespace);

-- Apart from the episodes, because they are large and few searches need one.
CREATE TABLE snapshots (
    episode INTEGER PRIMARY KEY REFERENCES episodes (id) ON DELETE CASCADE,
    slots BLOB NOT NULL
) STRICT;

-- Every key that was judged. `episode` outlives a fold, and is null if dropped or forgotten.
CREATE TABLE keys (
    namespace INTEGER NOT NULL REFERENCES namespaces (id) ON DELETE CASCADE,
    key BLOB NOT NULL,
    episode INTEGER,
    PRIMARY KEY (namespace, key)
) STRICT, WITHOUT ROWID;

-- A row for each live episode, with its id. Each term is written NAMESPACE_ID:term, so that no
-- two namespaces share a posting list.
CREATE VIRTUAL TABLE terms USING fts5 (
    words,
    tokenize = "ascii tokenchars '_-./:@'",
    detail = none,
    columnsize = 0
);

-- A row for each deletion whose bytes may still be in the files.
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
