-- Who said an episode. A controller's note and a summary have no role.
ALTER TABLE episodes ADD COLUMN role TEXT;
ALTER TABLE episodes ADD COLUMN name TEXT;
-- The id of the first episode of its turn, and of its conversation. Either may be gone since.
ALTER TABLE episodes ADD COLUMN turn INTEGER;
ALTER TABLE episodes ADD COLUMN thread INTEGER;
-- Whether it carries on the message of the episode before it.
ALTER TABLE episodes ADD COLUMN continues INTEGER NOT NULL DEFAULT 0;
-- Whether this server's model wrote it.
ALTER TABLE episodes ADD COLUMN generated INTEGER NOT NULL DEFAULT 0;
-- A JSON list of a summary's members.
ALTER TABLE episodes ADD COLUMN lines TEXT;

UPDATE episodes SET role = tags ->> 0 WHERE NOT is_summary AND tags IN ('["user"]', '["tool"]');

CREATE INDEX episodes_by_time ON episodes (namespace, time);
CREATE INDEX episodes_by_turn ON episodes (turn) WHERE turn IS NOT NULL;
CREATE INDEX episodes_by_thread ON episodes (thread) WHERE thread IS NOT NULL;
CREATE INDEX episodes_by_successor ON episodes (superseded_by) WHERE superseded_by IS NOT NULL;

-- The episodes that a turn's reply drew on.
CREATE TABLE sources (
    turn INTEGER NOT NULL,
    episode INTEGER NOT NULL REFERENCES episodes (id) ON DELETE CASCADE,
    PRIMARY KEY (turn, episode)
) STRICT, WITHOUT ROWID;

CREATE INDEX sources_by_episode ON sources (episode);

CREATE TRIGGER reply_removed AFTER DELETE ON episodes
WHEN old.role = 'assistant'
    AND NOT EXISTS (SELECT 1 FROM episodes WHERE turn = old.turn AND role = 'assistant') BEGIN
    DELETE FROM sources WHERE turn = old.turn;
END;

CREATE TRIGGER episode_restored AFTER UPDATE OF superseded_by ON episodes
WHEN old.superseded_by IS NOT NULL AND new.superseded_by IS NULL BEGIN
    UPDATE namespaces SET live = live + 1 WHERE id = old.namespace;
END;

-- Version 1 superseded episodes by their wording, and some of them were still true.
UPDATE episodes SET superseded_by = NULL WHERE superseded_by IS NOT NULL;
UPDATE namespaces SET epoch = lower(hex(randomblob(16)));

-- Keys now serve only imports, which need none for what was dropped or forgotten.
DELETE FROM keys WHERE episode IS NULL;
