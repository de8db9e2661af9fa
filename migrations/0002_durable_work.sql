-- Receipts, checkpoints, retention, draining and workspace management.

ALTER TABLE sites
    ADD COLUMN draining boolean NOT NULL DEFAULT false,
    ADD COLUMN main_folder text NOT NULL DEFAULT '';

ALTER TABLE workspaces
    ADD COLUMN description text NOT NULL DEFAULT '',
    ADD COLUMN last_used_at timestamptz NOT NULL DEFAULT now(),
    -- toolyard.v1.WorkspaceReport, from the last look inside.
    ADD COLUMN report bytea,
    -- The row stays for its jobs. Its name gets a suffix of '/' and its id, which frees the name.
    ADD COLUMN deleted_at timestamptz;

ALTER TABLE jobs
    ADD COLUMN operation_id text,
    ADD COLUMN label text,
    -- A caller waits for it, so it is admitted like a foreground command.
    ADD COLUMN interactive boolean NOT NULL DEFAULT false,
    -- Makes the id of an MCP task unguessable, which a job's own id need not be.
    ADD COLUMN handle uuid NOT NULL DEFAULT gen_random_uuid(),
    -- An index on the status itself would have to be rewritten when a job starts.
    ADD COLUMN succeeded boolean GENERATED ALWAYS AS (status = 'succeeded') STORED;
CREATE INDEX jobs_by_task ON jobs (owner, task_id, id) WHERE task_id IS NOT NULL;
CREATE INDEX jobs_finished ON jobs (owner, completed_at) WHERE completed_at IS NOT NULL;
-- So that a list by state does not read through all the jobs that succeeded.
CREATE INDEX jobs_unsuccessful ON jobs (owner, id) WHERE NOT succeeded;

-- Proof that a request was taken on. It outlives its job, so that a late retry runs nothing.
CREATE TABLE receipts (
    owner       uuid NOT NULL,
    job_id      text COLLATE "C" NOT NULL,
    fingerprint text NOT NULL,
    -- Counts up for each owner, so the first and the last bound how many there are without counting.
    ordinal     bigint NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (owner, job_id)
);
CREATE INDEX receipts_in_order ON receipts (owner, ordinal) WHERE ordinal > 0;
CREATE INDEX receipts_by_age ON receipts (created_at);

CREATE TABLE checkpoints (
    owner      uuid NOT NULL,
    task_id    text COLLATE "C" NOT NULL,
    revision   bigint NOT NULL,
    -- JSON as text, because jsonb cannot hold every JSON string and does not keep the order of keys.
    state      text NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (owner, task_id)
);

CREATE TABLE maintenance (
    only_row     boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    started_at   timestamptz NOT NULL DEFAULT now(),
    finished_at  timestamptz,
    deleted_jobs bigint NOT NULL DEFAULT 0
);
INSERT INTO maintenance DEFAULT VALUES;
