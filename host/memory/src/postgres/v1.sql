-- The tables of the embedded store, whose files explain the columns.
CREATE TABLE version (number bigint NOT NULL);
INSERT INTO version VALUES (0);

CREATE FUNCTION randomblob(integer) RETURNS bytea LANGUAGE sql AS
    'SELECT substr(sha256(uuid_send(gen_random_uuid())), 1, $1)';

CREATE TABLE namespaces (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    embedder text NOT NULL,
    embedder_name text NOT NULL,
    width bigint NOT NULL,
    epoch text NOT NULL DEFAULT '',
    stored bigint NOT NULL DEFAULT 0,
    live bigint NOT NULL DEFAULT 0,
    UNIQUE (owner, name)
);

-- Changes to a namespace's counts, which a transaction adds up before it commits. Updating one row for
-- each episode would make a long import quadratic.
CREATE UNLOGGED TABLE tallies (
    writer xid8 NOT NULL DEFAULT pg_current_xact_id(),
    namespace bigint NOT NULL,
    stored bigint NOT NULL,
    live bigint NOT NULL
);
CREATE INDEX ON tallies (writer);

CREATE SEQUENCE episode_ids;

CREATE TABLE episodes (
    id bigint PRIMARY KEY,
    namespace bigint NOT NULL REFERENCES namespaces,
    key bytea NOT NULL,
    time bigint NOT NULL,
    is_summary bigint NOT NULL,
    importance double precision NOT NULL,
    recalls bigint NOT NULL,
    superseded_by bigint,
    turn bigint,
    thread bigint,
    continues bigint NOT NULL,
    generated bigint NOT NULL,
    vector vector NOT NULL,
    role text,
    name text,
    goal text NOT NULL,
    decision text NOT NULL,
    outcome text NOT NULL,
    tags text NOT NULL,
    lines text
);
-- A search reads every vector of its namespace, so long text leaves the row first.
ALTER TABLE episodes ALTER COLUMN vector SET STORAGE MAIN;
CREATE INDEX ON episodes (namespace, id);
CREATE INDEX ON episodes (namespace, time);
CREATE INDEX ON episodes (turn) WHERE turn IS NOT NULL;
CREATE INDEX ON episodes (thread, id) WHERE thread IS NOT NULL;
CREATE INDEX ON episodes (superseded_by) WHERE superseded_by IS NOT NULL;

CREATE TABLE snapshots (
    episode bigint PRIMARY KEY REFERENCES episodes ON DELETE CASCADE,
    slots bytea NOT NULL
);

CREATE TABLE keys (
    namespace bigint NOT NULL REFERENCES namespaces ON DELETE CASCADE,
    key bytea NOT NULL,
    episode bigint NOT NULL,
    PRIMARY KEY (namespace, key)
);

CREATE TABLE terms (
    namespace bigint NOT NULL,
    term text COLLATE "C" NOT NULL,
    episode bigint NOT NULL,
    PRIMARY KEY (namespace, term, episode)
);
CREATE INDEX ON terms (episode);

CREATE TABLE sources (
    turn bigint NOT NULL,
    episode bigint NOT NULL REFERENCES episodes ON DELETE CASCADE,
    PRIMARY KEY (turn, episode)
);
CREATE INDEX ON sources (episode);

CREATE TABLE responses (
    owner text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    expires bigint NOT NULL,
    body text NOT NULL,
    items text NOT NULL,
    PRIMARY KEY (owner, id)
);
CREATE INDEX ON responses (expires);

CREATE FUNCTION follow_episode() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was_live integer := (TG_OP <> 'INSERT' AND old.superseded_by IS NULL)::integer;
    is_live integer := (TG_OP <> 'DELETE' AND new.superseded_by IS NULL)::integer;
BEGIN
    INSERT INTO ws_host.tallies (namespace, stored, live) VALUES (
        coalesce(new.namespace, old.namespace),
        (TG_OP = 'INSERT')::integer - (TG_OP = 'DELETE')::integer,
        is_live - was_live
    );
    IF TG_OP = 'INSERT' THEN
        INSERT INTO ws_host.keys VALUES (new.namespace, new.key, new.id)
            ON CONFLICT (namespace, key) DO UPDATE SET episode = new.id;
    ELSIF is_live = 0 THEN
        DELETE FROM ws_host.terms WHERE episode = old.id;
    END IF;
    IF TG_OP = 'DELETE' AND old.role = 'assistant'
        AND NOT EXISTS (SELECT FROM ws_host.episodes WHERE turn = old.turn AND role = 'assistant') THEN
        DELETE FROM ws_host.sources WHERE turn = old.turn;
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER follow_episode AFTER INSERT OR DELETE OR UPDATE OF superseded_by ON episodes
    FOR EACH ROW EXECUTE FUNCTION follow_episode();
