-- The gateway's links into workspaces, and the job service's snapshots.

CREATE TABLE links (
    id           text PRIMARY KEY,
    -- SHA-256 of the secret in its URL.
    hash         bytea NOT NULL UNIQUE,
    -- No foreign key: the operator need not have a row.
    owner        uuid NOT NULL,
    scopes       text[] NOT NULL,
    -- As its owner calls it. Another workspace that gets this name later does not get the link.
    workspace    text NOT NULL,
    workspace_id text NOT NULL,
    kind         text NOT NULL CHECK (kind IN ('download', 'upload', 'port')),
    -- A path, or a port's number.
    target       text NOT NULL,
    expires_at   timestamptz NOT NULL
);
CREATE INDEX links_by_owner ON links (owner);

ALTER TABLE workspaces
    -- With `job`: it is a fork or a move that is being filled, or what a move left behind, and no job's sandbox.
    ADD COLUMN is_copy boolean NOT NULL DEFAULT false,
    -- Until this job has ended, the workspace takes only reads.
    ADD COLUMN frozen_by bigint;

CREATE TABLE snapshots (
    id             text PRIMARY KEY,
    owner          uuid NOT NULL,
    -- What it was taken of. It outlives that.
    workspace      uuid NOT NULL REFERENCES workspaces,
    workspace_name text NOT NULL,
    profile        text NOT NULL,
    description    text NOT NULL,
    job            bigint NOT NULL,
    created_at     timestamptz NOT NULL DEFAULT now(),
    -- toolyard.v1.SnapshotRecipe. Null until all of its packs are stored.
    recipe         bytea,
    entries        bigint NOT NULL DEFAULT 0,
    bytes          bigint NOT NULL DEFAULT 0,
    -- toolyard.v1.TransferReport, if any file was not copied as it is.
    flaws          bytea
);
CREATE INDEX snapshots_by_owner ON snapshots (owner, created_at);

-- The object OWNER/ID in the store. Its row comes first, so that no object is forgotten.
CREATE TABLE snapshot_packs (
    id     uuid PRIMARY KEY,
    owner  uuid NOT NULL,
    bytes  bigint NOT NULL,
    -- toolyard.v1.PackIndex. Empty if the object may be damaged.
    chunks bytea NOT NULL
);
CREATE INDEX snapshot_packs_by_owner ON snapshot_packs (owner);

-- A snapshot that is being taken uses every pack of its owner's.
CREATE TABLE snapshot_uses (
    snapshot text NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    pack     uuid NOT NULL REFERENCES snapshot_packs,
    PRIMARY KEY (snapshot, pack)
);
CREATE INDEX snapshot_uses_by_pack ON snapshot_uses (pack);

-- Packs whose objects have yet to be deleted.
CREATE TABLE snapshot_litter (
    id    uuid PRIMARY KEY,
    owner uuid NOT NULL
);
