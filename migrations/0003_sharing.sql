-- Workspaces that are shared or change hands, and owners who have left.

ALTER TABLE workspaces
    -- Names the workspace's storage, whoever owns it later and under whatever name.
    ADD COLUMN folder text NOT NULL DEFAULT '',
    -- Guests call the workspace OWNER_NAME/NAME. Set when it is shared or handed over.
    ADD COLUMN owner_name text NOT NULL DEFAULT '',
    -- Principals' names, and 'group:NAME'.
    ADD COLUMN readers text[] NOT NULL DEFAULT '{}',
    ADD COLUMN writers text[] NOT NULL DEFAULT '{}';
UPDATE workspaces SET folder = owner || '/' || name;
CREATE INDEX workspaces_shared ON workspaces USING gin ((readers || writers));

-- Those besides its owner who have used a workspace, with the names by which it could be shared with them then.
CREATE TABLE guests (
    workspace uuid NOT NULL REFERENCES workspaces,
    owner     uuid NOT NULL,
    grantees  text[] NOT NULL,
    PRIMARY KEY (workspace, owner)
);
CREATE INDEX guests_by_owner ON guests (owner);

-- A guest's job is the guest's, so an executor finds a job by its workspace.
CREATE UNIQUE INDEX jobs_in_workspace ON jobs (workspace, id);

-- Their jobs are cancelled, also those that an executor reports later.
CREATE TABLE barred_owners (
    owner uuid PRIMARY KEY
);
